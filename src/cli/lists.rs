//! `warmlane policies` and `warmlane profiles`.

use super::console;
use super::policies::own_rules;
use crate::engine::Profile;
use crate::experiment::failure::Failure;
use crate::report::table::{Cell, Table};
use crate::routing::PolicySpec;

pub(super) fn policies() -> Result<(), Failure> {
    let mut table = Table::new(
        "--policy takes one of these names, or the path of a policy file.",
        ["Policy", "Rule"],
    );
    for name in PolicySpec::preset_names() {
        table.push(
            name,
            [Cell::text(PolicySpec::preset(name).map_err(Failure::input)?.description())],
        );
    }
    for (name, _) in own_rules() {
        table.push(name, [Cell::text("A rule that this program has added")]);
    }
    console::print(format_args!("{table}\n"))
}

pub(super) fn profiles() -> Result<(), Failure> {
    let entry = |name| {
        let Profile { kv_tokens, max_model_len, description, .. } = Profile::preset(name)?;
        Some(format!(
            "\n{name}: a KV pool of {kv_tokens} tokens, and a context length of {max_model_len}\n  {description}\n"
        ))
    };
    let entries: String = Profile::preset_names().filter_map(entry).collect();
    console::print(format_args!(
        "--profile takes one of these names, or the path of a profile.\n{entries}"
    ))
}
