//! Routes requests across vLLM workers, and shows which routing policy is best for a given traffic.

mod clock;
mod engine;
mod gpu;
mod prefix;
mod proxy;
pub mod routing;
mod summary;
mod trace;
mod transport;
mod usage;
mod wire;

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
