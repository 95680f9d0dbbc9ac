//! `--extra-route`: a path of a framework's own that workers serve.

use std::str::FromStr;

const MOST_BYTES: usize = 200;
/// How the last part of vLLM's and SGLang's control routes begins.
const CONTROL: [&str; 24] = [
    "abort_",
    "collective_rpc",
    "configure_",
    "continue_",
    "destroy_",
    "finish_weight",
    "flush_",
    "init_",
    "load_",
    "pause",
    "release_",
    "reset_",
    "resume",
    "scale_",
    "server_info",
    "set_",
    "shutdown",
    "sleep",
    "slow_down",
    "start_",
    "stop_",
    "unload_",
    "update_",
    "wake_up",
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct ExtraRoute(pub String);

impl FromStr for ExtraRoute {
    type Err = &'static str;

    fn from_str(path: &str) -> Result<Self, Self::Err> {
        let is_plain = |part: &str| {
            !matches!(part, "" | "." | "..")
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:".contains(&byte))
        };
        let parts = path.strip_prefix('/').filter(|rest| rest.split('/').all(is_plain));
        let (Some(parts), ..=MOST_BYTES) = (parts, path.len()) else {
            return Err("expected a plain path such as /skyrl/v1/generate");
        };
        let last = parts.rsplit('/').next().unwrap_or_default();
        if CONTROL.iter().any(|start| last.starts_with(start)) {
            return Err(
                "this is a control route, which would reach only one worker: call each worker directly",
            );
        }
        Ok(Self(path.to_owned()))
    }
}
