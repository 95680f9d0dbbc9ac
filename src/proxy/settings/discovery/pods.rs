//! Workers that are Kubernetes Pods.
//!
//! Each look-up lists them all, since a list made from events is wrong for good once one is missed.
//! A watch only brings the next look-up forward.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use futures_util::FutureExt;
use http::StatusCode;
use http::uri::PathAndQuery;
use serde::Deserialize;
use tower::BoxError;

use super::file::read;
use super::source::{Found, Source};
use super::watch::{Watch, WatchError};
use crate::proxy::settings::worker_spec::{ListError, WorkerSpec};
use crate::routing::Role;
use crate::transport::{Address, Client, ClientSettings, FetchError, Secret, client_tls};

/// For a whole list. It is within the time that any source is given.
const TIMEOUT: Duration = Duration::from_secs(5);
/// A Pod takes 5 KB or more, and a page's size is limited.
const PODS_PER_PAGE: &str = "250";

#[derive(Debug, Clone)]
pub(crate) struct ApiServer {
    pub url: Address,
    /// Both are read at each look-up, since they are rotated.
    pub token_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
}

#[derive(Debug)]
pub(crate) struct Pods {
    pub server: ApiServer,
    /// `None` for all.
    pub namespace: Option<String>,
    pub selector: String,
    pub port: u16,
    pub role: Role,
}

/// `items` is required, so that no other JSON passes for an empty fleet.
#[derive(Deserialize)]
struct Page {
    #[serde(default)]
    metadata: PageMetadata,
    #[serde(deserialize_with = "Option::deserialize")]
    items: Option<Vec<Pod>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PageMetadata {
    resource_version: String,
    r#continue: String,
}

#[derive(Deserialize)]
struct Pod {
    metadata: Metadata,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    uid: String,
    creation_timestamp: Option<String>,
    deletion_timestamp: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    #[serde(rename = "podIP")]
    pod_ip: String,
    conditions: Vec<Condition>,
}

#[derive(Deserialize)]
struct Condition {
    r#type: String,
    status: String,
}

impl Pod {
    /// A terminating Pod still says that it is ready.
    fn serves_at(&self) -> Option<IpAddr> {
        let Status { phase, pod_ip, conditions } = &self.status;
        let is_ready = conditions.iter().any(|one| one.r#type == "Ready" && one.status == "True");
        let serves = is_ready && phase == "Running" && self.metadata.deletion_timestamp.is_none();
        pod_ip.parse().ok().filter(|_| serves)
    }
}

impl fmt::Display for Pods {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "pods/{}/{}", self.namespace.as_deref().unwrap_or("*"), self.selector)
    }
}

#[derive(Debug, thiserror::Error)]
enum PodsError {
    #[error("{server}: {error}{advice}")]
    Refused { server: String, error: WatchError, advice: &'static str },
    #[error("{server} gave no list of Pods: {error}")]
    NoList { server: String, error: serde_json::Error },
    #[error("it matches over the limit of {} Pods", WorkerSpec::MOST)]
    TooMany,
    #[error("{}: {cause}", path.display())]
    Token { path: PathBuf, cause: io::Error },
    #[error("cannot ask for its Pods: {0}")]
    Query(#[from] http::uri::InvalidUri),
}

impl Source for Pods {
    fn look_up(&self, ranks: u32) -> Result<Found, BoxError> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let tls = client_tls(self.server.ca_file.as_deref())?;
        let client = ClientSettings { connect_timeout: TIMEOUT, tls };
        let token = self.token()?;
        let listing = self.list(&client, token.as_ref());
        let listed = runtime.block_on(async { tokio::time::timeout(TIMEOUT, listing).await });
        let (pods, version) = listed.map_err(|_| self.explain(FetchError::Timeout(TIMEOUT)))??;
        // From the list's own version, no change falls between the list and the watch.
        let path = self.path(&[("watch", "1"), ("resourceVersion", &version)])?;
        let watch = Watch { server: self.server.url.clone(), path, client, token };
        let serving = pods.iter().map(|pod| pod.metadata.uid.clone()).collect();
        let change = change_to(serving, watch).boxed();
        let workers = workers_of(pods, self.port, ranks)?.into_iter();
        Ok(Found { workers: workers.map(|one| one.in_role(self.role)).collect(), change })
    }
}

/// Waits for a Pod to begin or cease to serve. Most events say neither, and are worth no new list.
async fn change_to(serving: HashSet<String>, watch: Watch) -> Result<(), BoxError> {
    let matters = |pod: &Pod, exists| {
        (exists && pod.serves_at().is_some()) != serving.contains(&pod.metadata.uid)
    };
    let Err(error) = watch.until(matters).await else { return Ok(()) };
    let advice = match error {
        WatchError::Fetch(FetchError::Status(StatusCode::FORBIDDEN)) => {
            ": give the router a Role that may watch pods"
        }
        _ => "",
    };
    Err(PodsError::Refused { server: watch.server.to_string(), error, advice }.into())
}

impl Pods {
    /// Those that serve, and the list's version.
    async fn list(
        &self,
        client: &ClientSettings,
        token: Option<&Secret>,
    ) -> Result<(Vec<Pod>, String), PodsError> {
        let client = Client::new(client);
        let mut pods = Vec::new();
        let mut next = String::new();
        loop {
            let path = self.path(&[("limit", PODS_PER_PAGE), ("continue", &next)])?;
            let page = client.fetch(&self.server.url, &path, token, TIMEOUT).await;
            let page = page.map_err(|error| self.explain(error))?;
            let page: Page = serde_json::from_slice(&page).map_err(|error| PodsError::NoList {
                server: self.server.url.to_string(),
                error,
            })?;
            pods.extend(page.items.into_iter().flatten().filter(|pod| pod.serves_at().is_some()));
            next = page.metadata.r#continue;
            if next.is_empty() {
                return Ok((pods, page.metadata.resource_version));
            }
            if pods.len() > WorkerSpec::MOST {
                return Err(PodsError::TooMany);
            }
        }
    }

    fn token(&self) -> Result<Option<Secret>, PodsError> {
        let Some(path) = &self.server.token_file else { return Ok(None) };
        let token = read(path)
            .and_then(|text| Secret::new(text.trim()).ok_or(io::Error::other("it holds no token")));
        token.map(Some).map_err(|cause| PodsError::Token { path: path.clone(), cause })
    }

    /// Parameters with no value are left out.
    fn path(&self, parameters: &[(&str, &str)]) -> Result<PathAndQuery, PodsError> {
        let scope = self.namespace.as_ref().map(|name| format!("/namespaces/{name}"));
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.append_pair("labelSelector", &self.selector);
        query.extend_pairs(parameters.iter().filter(|(_, value)| !value.is_empty()));
        let path = format!("/api/v1{}/pods?{}", scope.unwrap_or_default(), query.finish());
        Ok(path.parse()?)
    }

    fn explain(&self, error: FetchError) -> PodsError {
        let advice = match error {
            FetchError::Status(StatusCode::BAD_REQUEST) => ": check --selector",
            FetchError::Status(StatusCode::UNAUTHORIZED) => ": check --kubernetes-token-file",
            FetchError::Status(StatusCode::FORBIDDEN) if self.namespace.is_none() => {
                ": give --service-discovery-namespace, or a ClusterRole that may list pods"
            }
            FetchError::Status(StatusCode::FORBIDDEN) => {
                ": give the router a Role that may list pods"
            }
            _ => "",
        };
        PodsError::Refused { server: self.server.url.to_string(), error: error.into(), advice }
    }
}

/// A Pod on a lost node can be listed at an address that has been given out again, so the newest that
/// serves counts.
fn workers_of(mut pods: Vec<Pod>, port: u16, ranks: u32) -> Result<Vec<WorkerSpec>, ListError> {
    pods.sort_by(|a, b| a.metadata.creation_timestamp.cmp(&b.metadata.creation_timestamp));
    let uids = pods.iter().filter_map(|pod| Some((pod.serves_at()?, &pod.metadata.uid)));
    let uids = BTreeMap::from_iter(uids);
    let servers =
        Vec::from_iter(uids.keys().map(|&ip| Address::of_socket(SocketAddr::new(ip, port))));
    let uids = uids.values().flat_map(|&uid| std::iter::repeat_n(uid, ranks as usize));
    let workers = WorkerSpec::list(&servers, ranks, &[])?.into_iter().zip(uids);
    Ok(workers.map(|(spec, uid)| WorkerSpec { instance: Some(uid.clone()), ..spec }).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(uid: &str, ip: &str) -> Value {
        json!({"metadata": {"uid": uid, "creationTimestamp": uid},
            "status": {"phase": "Running", "podIP": ip, "conditions": [{"type": "Ready", "status": "True"}]}})
    }

    fn workers(pods: Value, ranks: u32) -> Vec<String> {
        let workers = workers_of(serde_json::from_value(pods).unwrap(), 81, ranks).unwrap();
        workers.iter().map(|one| format!("{one} {}", one.instance.as_ref().unwrap())).collect()
    }

    #[test]
    fn only_a_running_and_ready_pod_with_an_address_that_is_not_terminating_serves() {
        let spoilers: [fn(&mut Value); 5] = [
            |pod| pod["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z"),
            |pod| pod["status"]["conditions"][0]["status"] = json!("False"),
            |pod| pod["status"]["conditions"][0]["type"] = json!("PodScheduled"),
            |pod| pod["status"]["phase"] = json!("Failed"),
            |pod| pod["status"]["podIP"] = json!(""),
        ];
        for spoil in spoilers {
            let mut pods = json!([pod("a", "127.0.0.2"), pod("b", "::1")]);
            spoil(&mut pods[0]);
            assert_eq!(workers(pods, 1), ["http://[::1]:81 b"]);
        }
    }

    #[test]
    fn the_newest_pod_on_an_address_has_all_its_ranks() {
        let pods = json!([pod("2", "127.0.0.2"), pod("1", "127.0.0.2")]);
        assert_eq!(workers(pods, 2), ["http://127.0.0.2:81@0 2", "http://127.0.0.2:81@1 2"]);
    }

    #[test]
    fn other_json_is_not_an_empty_list() {
        let parses = |text| serde_json::from_str::<Page>(text).is_ok();
        assert!(parses(r#"{"items": []}"#) && parses(r#"{"items": null}"#));
        assert!(!parses(r#"{"kind": "Status", "metadata": {}}"#));
    }
}
