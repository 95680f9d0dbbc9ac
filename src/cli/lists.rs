//! `warmlane policies` and `warmlane profiles`.

use super::console;
use crate::engine::Profile;
use crate::failure::Failure;
use crate::report::table::{Cell, Table};
use crate::routing::PolicySpec;

pub(super) fn policies() -> Result<(), Failure> {
    let mut table = Table::new(
        "Give one to --policy by name, or your own by its file's path.",
        ["Policy", "Rule"],
    );
    for name in PolicySpec::preset_names() {
        table.push(
            name,
            [Cell::text(PolicySpec::preset(name).map_err(Failure::input)?.description())],
        );
    }
    console::print(format_args!("{table}\n"))
}

pub(super) fn profiles() -> Result<(), Failure> {
    let entry = |name| {
        let Profile { kv_tokens, max_model_len, description, .. } = Profile::preset(name)?;
        Some(format!(
            "\n{name}: a KV pool of {kv_tokens} tokens, and requests of up to {max_model_len}\n  {description}\n"
        ))
    };
    let entries: String = Profile::preset_names().filter_map(entry).collect();
    console::print(format_args!(
        "Give one to --profile by name, or your own by its file's path.\n{entries}"
    ))
}
