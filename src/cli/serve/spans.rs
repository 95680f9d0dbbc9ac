//! The flags for OpenTelemetry.

use clap::Args;
use http::Uri;

use crate::cli::values::within;
use crate::proxy::Tracing;
use crate::transport::Address;

const GRPC_PORT: u16 = 4317;

#[derive(Debug, Args)]
#[command(next_help_heading = "Tracing")]
pub(super) struct TraceFlags {
    /// Export a span for each request, wait and attempt, by OTLP over HTTP
    #[arg(long)]
    enable_trace: bool,
    /// The collector, as HOST:PORT or a URL [default: as OTEL_EXPORTER_OTLP_ENDPOINT says, or localhost:4318]
    #[arg(long, value_name = "URL", value_parser = endpoint)]
    otlp_traces_endpoint: Option<Uri>,
    /// The share of requests to trace, of those whose client hasn't decided
    #[arg(long, value_name = "SHARE", value_parser = within(0.0..=1.0), default_value_t = 1.0)]
    otel_sampling_ratio: f64,
    /// Routes that get no spans. Health checks never do
    #[arg(long, value_name = "PATH", num_args = 0.., value_delimiter = ',')]
    otel_excluded_paths: Vec<String>,
}

fn endpoint(text: &str) -> Result<Uri, &'static str> {
    const EXPECTED: &str = "expected HOST:PORT, or a URL such as http://collector:4318/v1/traces. \
        A key goes in OTEL_EXPORTER_OTLP_HEADERS";
    let url = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    url.parse::<Address>().map_err(|_| EXPECTED)?;
    let uri: Uri = url.parse().map_err(|_| EXPECTED)?;
    if uri.path() != "/" {
        return Ok(uri);
    }
    format!("{}/v1/traces", url.trim_end_matches('/')).parse().map_err(|_| EXPECTED)
}

impl TraceFlags {
    pub fn tracing(&self) -> Option<Tracing> {
        match &self.otlp_traces_endpoint {
            Some(_) if !self.enable_trace => {
                tracing::warn!("--otlp-traces-endpoint has no effect without --enable-trace");
            }
            Some(endpoint) if endpoint.port_u16() == Some(GRPC_PORT) => tracing::warn!(
                "--otlp-traces-endpoint has gRPC's usual port, but spans go over HTTP, whose port is usually 4318"
            ),
            _ => {}
        }
        self.enable_trace.then(|| Tracing {
            endpoint: self.otlp_traces_endpoint.as_ref().map(Uri::to_string),
            sampling_ratio: self.otel_sampling_ratio,
            excluded_routes: self.otel_excluded_paths.clone(),
        })
    }
}
