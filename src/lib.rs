//! Routes requests across vLLM workers, and shows which routing policy is best for a given traffic.
//!
//! To add a policy of your own to the command line, see [`Cli`].

mod bench;
mod calibrate;
pub mod cli;
pub mod dispatch;
mod engine;
mod experiment;
mod external;
mod formats;
#[cfg(fuzzing)]
pub mod fuzzing;
mod gpu;
mod load;
mod mock;
mod plan;
mod policies;
mod prefix;
mod presets;
mod proxy;
mod report;
pub mod routing;
mod run;
mod runtime;
mod scenario;
mod sim;
mod trace;
mod transport;
mod wire;

pub use cli::Cli;
pub use prefix::Prefix;

/// Property tests draw the same cases on every run, and write no files.
#[cfg(test)]
fn seeded_cases(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(7),
        failure_persistence: None,
        ..Default::default()
    }
}
