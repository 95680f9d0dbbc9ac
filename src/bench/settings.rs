//! What a load test sends, and where.

use std::path::PathBuf;

use super::arrivals::Arrivals;
use super::prompts::Prompts;
use crate::experiment::Restart;
use crate::load::Access;
use crate::run::{Slo, Source};
use crate::transport::Address;

#[derive(Debug)]
pub(crate) struct Bench {
    pub access: Access,
    pub address: Address,
    pub source: Source,
    pub prompts: Prompts,
    pub arrivals: Arrivals,
    pub requests: usize,
    pub warm_ups: usize,
    pub slo: Option<Slo>,
    pub seed: u64,
    pub restart: Option<Restart>,
    pub folder: PathBuf,
    pub command: Vec<String>,
}
