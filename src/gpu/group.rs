//! How a worker's GPUs are named.

use std::fmt;
use std::str::FromStr;

use crate::transport::Address;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum GpuId {
    Index(u32),
    Uuid(String),
}

impl fmt::Display for GpuId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => index.fmt(formatter),
            Self::Uuid(uuid) => uuid.fmt(formatter),
        }
    }
}

/// One worker's GPUs: indices or UUIDs joined by `+` and, on another host, `@` and its exporter.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct GpuGroup {
    pub(super) ids: Vec<GpuId>,
    pub(super) exporter: Option<Address>,
}

impl FromStr for GpuGroup {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (ids, url) = text.split_once('@').map_or((text, None), |(ids, url)| (ids, Some(url)));
        let id = |text: &str| match text.parse() {
            Ok(index) => Ok(GpuId::Index(index)),
            Err(_) if text.starts_with("GPU-") || text.starts_with("MIG-") => {
                Ok(GpuId::Uuid(text.to_owned()))
            }
            Err(_) => Err("expected a GPU's index or UUID (GPU-...), or several joined by +"),
        };
        let exporter = |url: &str| {
            let base = url.trim().strip_suffix("/metrics").unwrap_or(url);
            base.parse()
                .map_err(|_| "expected dcgm-exporter's URL after @, as in 0@http://host:9400")
        };
        Ok(Self {
            ids: ids.split('+').map(str::trim).map(id).collect::<Result<_, _>>()?,
            exporter: url.map(exporter).transpose()?,
        })
    }
}
