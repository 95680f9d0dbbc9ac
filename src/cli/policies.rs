//! `warmlane policies`.

use super::console;
use crate::failure::Failure;
use crate::report::table::{Cell, Table};
use crate::routing::PolicySpec;

pub(super) fn list() -> Result<(), Failure> {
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
