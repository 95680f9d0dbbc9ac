//! The GPUs of another host, from its dcgm-exporter's page.

use std::time::Duration;

use http::uri::PathAndQuery;

use super::group::GpuId;
use super::reading::Figure;
use crate::formats::exposition::{Sample, samples};
use crate::transport::{Address, Client, FetchError};

const TIMEOUT: Duration = Duration::from_secs(2);
const MEBIBYTE: f64 = (1 << 20) as f64;
/// DCGM writes "no value" as a number from 2³¹ − 16 up, and some exporters pass it on.
const MOST_MEBIBYTES: f64 = 1e9;
const MAX_ROWS: usize = 10_000;

#[derive(Debug)]
struct Row {
    index: Option<u32>,
    uuid: Option<String>,
    is_mig: bool,
    figure: Figure,
    /// `None` if it is blank.
    value: Option<f64>,
}

impl Row {
    fn of(sample: Sample<'_>) -> Option<Self> {
        let (figure, most, unit) = match sample.name {
            "DCGM_FI_DEV_GPU_UTIL" => (Figure::Utilization, 100.0, 1.0),
            "DCGM_FI_DEV_FB_USED" => (Figure::Memory, MOST_MEBIBYTES, MEBIBYTE),
            _ => return None,
        };
        Some(Self {
            index: sample.number("gpu"),
            uuid: sample.label("UUID").map(str::to_owned),
            is_mig: sample.label("GPU_I_ID").is_some(),
            figure,
            value: (0.0..=most).contains(&sample.value).then_some(sample.value * unit),
        })
    }

    fn is_of(&self, id: &GpuId) -> bool {
        match id {
            GpuId::Index(index) => self.index == Some(*index),
            GpuId::Uuid(uuid) => self.uuid.as_ref() == Some(uuid),
        }
    }
}

#[derive(Debug)]
pub(crate) struct ExporterPage(Vec<Row>);

impl ExporterPage {
    pub fn parse(page: &[u8]) -> Self {
        Self(samples(&String::from_utf8_lossy(page)).filter_map(Row::of).take(MAX_ROWS).collect())
    }

    #[cfg(fuzzing)]
    pub fn first_gpu(&self) -> [Option<f64>; 2] {
        [Figure::Utilization, Figure::Memory].map(|figure| self.read(&GpuId::Index(0), figure).ok())
    }

    /// The workers' key is not the exporter's to see.
    pub(super) async fn fetch(client: &Client, exporter: &Address) -> Result<Self, FetchError> {
        let path = PathAndQuery::from_static("/metrics");
        client.fetch(exporter, &path, None, TIMEOUT).await.map(|page| Self::parse(&page))
    }

    pub(super) fn read(&self, id: &GpuId, figure: Figure) -> Result<f64, &'static str> {
        let rows = || self.0.iter().filter(|row| row.is_of(id));
        let first = rows().next().ok_or("the exporter doesn't list it")?;
        if rows().any(|row| row.is_mig) {
            return Err("it is split by MIG, and no row is of the whole");
        }
        if rows().any(|row| row.uuid != first.uuid) {
            return Err("several GPUs on the page have that index: name it by UUID");
        }
        // A GPU that pods share has the same row once for each.
        let row = rows().find(|row| row.figure == figure);
        row.and_then(|row| row.value).ok_or("the exporter has no value for it")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(rows: &[(&str, &str, &str)], id: &GpuId) -> [Option<f64>; 2] {
        let line = |(name, labels, value): &(&str, &str, &str)| {
            format!("DCGM_FI_DEV_{name}{{{labels},modelName=\"NVIDIA H20, 96GB\"}} {value}\n")
        };
        let page = ExporterPage::parse(rows.iter().map(line).collect::<String>().as_bytes());
        [Figure::Utilization, Figure::Memory].map(|figure| page.read(id, figure).ok())
    }

    const A: &str = r#"gpu="0",UUID="GPU-a""#;
    const B: &str = r#"gpu="1",UUID="GPU-b""#;
    const FIRST: GpuId = GpuId::Index(0);

    #[test]
    fn a_gpu_is_found_by_index_or_uuid_and_counts_once_however_many_pods_share_it() {
        let rows = [
            ("GPU_UTIL", B, "0"),
            ("GPU_UTIL", A, "40"),
            ("FB_FREE", A, "7"),
            ("FB_USED", A, "2"),
            ("FB_USED", A, "2"),
        ];
        assert_eq!(read(&rows, &FIRST), [Some(40.0), Some(2.0 * MEBIBYTE)]);
        assert_eq!(read(&rows, &GpuId::Uuid("GPU-b".to_owned())), [Some(0.0), None]);
        assert_eq!(read(&rows, &GpuId::Index(2)), [None, None]);
    }

    #[test]
    fn a_blank_is_no_value() {
        for blank in ["2147483634", "9223372036854775794", "140737488355330.0", "NaN", "-1", ""] {
            let rows = [("GPU_UTIL", A, blank), ("FB_USED", A, blank)];
            assert_eq!(read(&rows, &FIRST), [None, None], "{blank}");
        }
    }

    #[test]
    fn neither_a_mig_instance_nor_another_hosts_gpu_is_taken_for_the_gpu() {
        let instance = format!(r#"{A},GPU_I_PROFILE="1g.10gb",GPU_I_ID="3""#);
        for other in [&instance, r#"gpu="0",UUID="GPU-c""#] {
            assert_eq!(
                read(&[("GPU_UTIL", A, "0"), ("FB_USED", other, "9")], &FIRST),
                [None, None]
            );
        }
    }
}
