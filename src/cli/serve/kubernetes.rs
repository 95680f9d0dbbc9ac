//! The flags for finding workers among Kubernetes Pods. All but the last two are vllm-router's.

use std::path::{Path, PathBuf};

use clap::Args;

use crate::cli::values::count;
use crate::experiment::failure::Failure;
use crate::proxy::{ApiServer, Pods};
use crate::routing::Role;
use crate::transport::Address;

const POD_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

fn requirement(text: &str) -> Result<String, &'static str> {
    if text.chars().any(char::is_alphanumeric) {
        Ok(text.to_owned())
    } else {
        Err("expected a label and its value, such as app=vllm")
    }
}

fn namespace(text: &str) -> Result<String, &'static str> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if !text.is_empty() && text.chars().all(is_allowed) {
        Ok(text.to_owned())
    } else {
        Err("a namespace's name has only lower-case letters, digits and hyphens")
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Discovery")]
pub(super) struct KubernetesFlags {
    /// Find workers among Kubernetes Pods
    #[arg(long)]
    service_discovery: bool,
    /// The labels that those Pods must all have
    #[arg(long, value_name = "KEY=VALUE", num_args = 1.., value_parser = requirement)]
    selector: Vec<String>,
    /// The same for prefill workers
    #[arg(long, value_name = "KEY=VALUE", num_args = 1.., value_parser = requirement, requires = "vllm_pd_disaggregation")]
    prefill_selector: Vec<String>,
    /// The same for decode workers
    #[arg(long, value_name = "KEY=VALUE", num_args = 1.., value_parser = requirement, requires = "vllm_pd_disaggregation")]
    decode_selector: Vec<String>,
    /// Their namespace [default: all]
    #[arg(long, value_name = "NAME", value_parser = namespace)]
    service_discovery_namespace: Option<String>,
    /// The port that they serve on
    #[arg(long, value_name = "PORT", value_parser = count::<u16>(1..=65_535), default_value_t = 80)]
    service_discovery_port: u16,
    /// The API server [default: that of the cluster which the router runs in]
    #[arg(long, value_name = "URL")]
    kubernetes_url: Option<Address>,
    /// Its bearer token, read at each look-up. A ca.crt beside it is trusted in place of --ca-cert [default: the Pod's own, unless --kubernetes-url is given]
    #[arg(long, value_name = "FILE")]
    kubernetes_token_file: Option<PathBuf>,
}

impl KubernetesFlags {
    pub fn pods(&self, ca_file: Option<&Path>) -> Result<Vec<Pods>, Failure> {
        let mut selectors = vec![
            (&self.selector, Role::Decode),
            (&self.decode_selector, Role::Decode),
            (&self.prefill_selector, Role::Prefill),
        ];
        selectors.retain(|(labels, _)| !labels.is_empty());
        if self.service_discovery == selectors.is_empty() {
            return Err(Failure::input(
                "--service-discovery and --selector need each other, as in --service-discovery --selector app=vllm",
            ));
        }
        if !self.service_discovery {
            return Ok(Vec::new());
        }
        // The Pod's token is never sent to a server that the user has named.
        let (url, own_token) = match &self.kubernetes_url {
            Some(url) => (url.clone(), None),
            None => (own_cluster()?, Some(PathBuf::from(POD_TOKEN))),
        };
        let token_file = self.kubernetes_token_file.clone().or(own_token);
        let beside = token_file.as_ref().map(|token| token.with_file_name("ca.crt"));
        let ca_file = beside.filter(|path| path.exists()).or(ca_file.map(Path::to_owned));
        let server = ApiServer { url, token_file, ca_file };
        let pods = |(labels, role): (&Vec<String>, Role)| Pods {
            server: server.clone(),
            namespace: self.service_discovery_namespace.clone(),
            selector: labels.join(","),
            port: self.service_discovery_port,
            role,
        };
        Ok(selectors.into_iter().map(pods).collect())
    }
}

fn own_cluster() -> Result<Address, Failure> {
    let variable = |name: &str| {
        std::env::var(name).map_err(|_| {
            Failure::Input(format!(
                "--service-discovery needs --kubernetes-url outside a cluster: {name} is not set"
            ))
        })
    };
    let host = variable("KUBERNETES_SERVICE_HOST")?;
    let port = variable("KUBERNETES_SERVICE_PORT")?;
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    format!("https://{host}:{port}").parse().map_err(|cause| {
        Failure::Input(format!("KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT: {cause}"))
    })
}
