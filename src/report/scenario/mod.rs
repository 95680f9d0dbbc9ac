//! The tables and figures that a comparison has only under a scenario.

mod panels;
mod tables;
#[cfg(test)]
mod tests;

pub(super) use self::tables::results;
