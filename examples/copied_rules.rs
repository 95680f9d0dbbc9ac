//! The built-in rules, compiled outside the crate as a user's own would be.
//!
//! That it builds shows that they use only public items. To change one, start from a copy of it.

// Their tests belong to the crate.
#![cfg(not(test))]

#[allow(dead_code, reason = "only one of the rules is added")]
#[path = "../src/policies/mod.rs"]
mod policies;

use warmlane::routing;

fn main() -> std::process::ExitCode {
    warmlane::Cli::new().rule::<policies::leastdelay::LeastDelay>("copied_leastdelay").main()
}
