//! Reads groups of GPUs, wherever each is, and logs each failure once.

use std::path::Path;

use foldhash::{HashMap, HashSet};
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::dcgm::ExporterPage;
use super::group::GpuGroup;
use super::nvml::{LocalGpus, NoSuchGpu};
use super::reading::{Figure, Reading};
use crate::transport::{Address, Client, ClientSettings};

const MAX_WARNINGS: usize = 10_000;

#[derive(Debug)]
pub(crate) struct Gpus {
    local: LocalGpus,
    pub(super) client: ClientSettings,
    /// What has been logged as failing, which is not logged again.
    warned: Mutex<HashSet<String>>,
}

impl Gpus {
    /// Checks that those of the GPUs that are said to be on this host exist.
    pub fn open<'a>(
        library: Option<&Path>,
        client: ClientSettings,
        groups: impl IntoIterator<Item = &'a GpuGroup>,
    ) -> Result<Self, NoSuchGpu> {
        let local = LocalGpus::new(library);
        let here = groups.into_iter().filter(|group| group.exporter.is_none());
        here.flat_map(|group| &group.ids).try_for_each(|id| local.check(id))?;
        Ok(Self { local, client, warned: Mutex::default() })
    }

    /// A reading for each group. Each exporter is asked once, and all at the same time.
    pub(super) async fn read(&self, client: &Client, groups: &[GpuGroup]) -> Vec<Reading> {
        let exporters: HashSet<&Address> = groups.iter().flat_map(|g| &g.exporter).collect();
        let fetch = async |exporter| {
            let page = ExporterPage::fetch(client, exporter).await;
            let warn = |error: &_| self.warn(format!("no GPU readings from {exporter}"), error);
            Some((exporter, page.inspect_err(warn).ok()?))
        };
        let pages = join_all(exporters.into_iter().map(fetch)).await;
        let pages: HashMap<&Address, ExporterPage> = pages.into_iter().flatten().collect();
        let read = |group: &GpuGroup| {
            let total = |figure| self.total(group, figure, &pages);
            Reading {
                utilization: total(Figure::Utilization).map(|sum| sum / group.ids.len() as f64),
                memory_bytes: total(Figure::Memory).map(|bytes| bytes as u64),
            }
        };
        groups.iter().map(read).collect()
    }

    fn total(
        &self,
        group: &GpuGroup,
        figure: Figure,
        pages: &HashMap<&Address, ExporterPage>,
    ) -> Option<f64> {
        let of_one = |id| {
            let (value, place) = match &group.exporter {
                Some(exporter) => {
                    let value = pages.get(exporter)?.read(id, figure);
                    (value.map_err(str::to_owned), format!("@{exporter}"))
                }
                None => (self.local.read(id, figure)?.map_err(|e| e.to_string()), String::new()),
            };
            let warn = |cause: &_| self.warn(format!("GPU {id}{place} gives no {figure}"), cause);
            value.inspect_err(warn).ok()
        };
        group.ids.iter().map(of_one).sum()
    }

    fn warn(&self, what: String, cause: &impl std::fmt::Display) {
        let mut warned = self.warned.lock();
        if warned.len() < MAX_WARNINGS && !warned.contains(&what) {
            tracing::warn!("{what}: {cause}");
            warned.insert(what);
        }
    }
}
