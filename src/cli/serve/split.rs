//! The flags that put prefill and decode on separate workers. All but the last are vllm-router's.

use clap::{Args, ValueHint};

use crate::cli::policies::servable;
use crate::routing::PolicySpec;
use crate::transport::Address;

const SWITCH: &str = "vllm_pd_disaggregation";

/// vllm-router takes a bootstrap port, or `none`, after each URL.
fn prefill_url(text: &str) -> Result<Option<Address>, &'static str> {
    if text.parse::<u16>().is_ok() {
        return Err(
            "a bootstrap port is for SGLang's split or vLLM's MooncakeConnector, and only vLLM's NixlConnector is supported",
        );
    }
    if text.eq_ignore_ascii_case("none") { Ok(None) } else { text.parse().map(Some) }
}

fn connector(text: &str) -> Result<(), &'static str> {
    let is_nixl = text.eq_ignore_ascii_case("nixl");
    is_nixl.then_some(()).ok_or("only vLLM's NixlConnector, `nixl`, is supported")
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Prefill and decode")]
pub(super) struct SplitFlags {
    /// Let prompts be computed on prefill workers, whose KV decode workers pull through vLLM's NixlConnector
    #[arg(long)]
    pub vllm_pd_disaggregation: bool,
    /// Workers that only prefill. It can be repeated
    #[arg(long, value_name = "URL", num_args = 1.., value_delimiter = ',', value_parser = prefill_url, requires = SWITCH)]
    prefill: Vec<std::option::Option<Address>>,
    /// Workers that decode, as those of --worker-urls do. It can be repeated
    #[arg(long, value_name = "URL", num_args = 1.., value_delimiter = ',', requires = SWITCH)]
    pub decode: Vec<Address>,
    /// The policy that chooses among prefill workers [default: --policy]
    #[arg(long, value_name = "NAME|FILE", value_parser = servable, value_hint = ValueHint::FilePath, requires = SWITCH)]
    pub prefill_policy: Option<PolicySpec>,
    /// The policy that chooses among decode workers, and whether to split [default: --policy]
    #[arg(long, value_name = "NAME|FILE", value_parser = servable, value_hint = ValueHint::FilePath, requires = SWITCH)]
    pub decode_policy: Option<PolicySpec>,
    /// The workers' KV connector, which must be nixl
    #[arg(long, value_name = "NAME", value_parser = connector)]
    kv_connector: Option<()>,
    /// Pass on a client's own kv_transfer_params, which name a host for a worker to dial. Set it only behind a proxy that does the split
    #[arg(long)]
    pub allow_kv_transfer_params: bool,
}

impl SplitFlags {
    pub fn prefill_urls(&self) -> impl Iterator<Item = &Address> {
        self.prefill.iter().flatten()
    }
}
