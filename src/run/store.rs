//! A run's folder, written so that an interrupted run leaves what had finished.

use std::path::{Path, PathBuf};

use super::file::{FileError, LineWriter, read_json, read_lines, write_json};
use super::{GpuSample, Record, Run, RunInfo, Status, Window, WorkingSet, Workload};

const INFO: &str = "run.json";
const RECORDS: &str = "requests.jsonl";
const GPU: &str = "gpu.jsonl";

#[derive(Debug)]
pub(crate) struct RunWriter {
    folder: PathBuf,
    run: Run,
    records: LineWriter,
    gpu: LineWriter,
}

impl RunWriter {
    pub fn create(folder: &Path, info: RunInfo) -> Result<Self, FileError> {
        let info = RunInfo { status: Status::Partial, ..info };
        info.save(folder)?;
        Ok(Self {
            folder: folder.to_owned(),
            run: Run { info, records: Vec::new(), gpu: Vec::new() },
            records: LineWriter::create(folder.join(RECORDS))?,
            gpu: LineWriter::create(folder.join(GPU))?,
        })
    }

    pub fn info_mut(&mut self) -> &mut RunInfo {
        &mut self.run.info
    }

    pub fn add_records(&mut self, mut records: Vec<Record>) -> Result<(), FileError> {
        self.records.append(&records)?;
        if self.run.records.is_empty() {
            self.run.records = records;
        } else {
            self.run.records.append(&mut records);
        }
        Ok(())
    }

    pub fn add_gpu_samples(&mut self, samples: &[GpuSample]) -> Result<(), FileError> {
        self.run.gpu.extend(samples);
        self.gpu.append(samples)
    }

    /// The run is complete if every request of its trace has a record.
    pub fn finish(mut self, workload: &Workload) -> Result<Run, FileError> {
        let Run { info, records, .. } = &mut self.run;
        if records.len() == info.trace.requests {
            info.status = Status::Complete;
            info.working_set = Window::at_full_load(records, &info.trace, &info.settings)
                .and_then(|window| WorkingSet::of(workload, records, window));
        }
        self.run.info.save(&self.folder)?;
        self.run.records.sort_unstable_by_key(|record| record.index);
        Ok(self.run)
    }
}

impl RunInfo {
    const MAX_WORKERS: usize = 1_000_000;

    pub fn save(&self, folder: &Path) -> Result<(), FileError> {
        write_json(&folder.join(INFO), self)
    }

    pub fn load(folder: &Path) -> Result<Self, FileError> {
        let path = folder.join(INFO);
        let info: Self = read_json(&path)?;
        if info.settings.workers > Self::MAX_WORKERS {
            return Err(FileError::new(
                &path,
                format!("`workers` is over the limit of {}", Self::MAX_WORKERS),
            ));
        }
        Ok(info)
    }
}

impl Run {
    pub fn is_in(folder: &Path) -> bool {
        folder.join(INFO).is_file()
    }

    /// Has it made again on resuming, though every request has a record.
    pub fn mark_partial(&mut self, folder: &Path) -> Result<(), FileError> {
        self.info.status = Status::Partial;
        self.info.save(folder)
    }

    pub fn load(folder: &Path) -> Result<Self, FileError> {
        let mut info = RunInfo::load(folder)?;
        let records_path = folder.join(RECORDS);
        let mut records: Vec<Record> = read_lines(&records_path)?;
        records.sort_unstable_by_key(|record| record.index);
        // Releases that didn't count attempts never retried in an experiment.
        for record in records.iter_mut().filter(|record| record.worker.is_some()) {
            record.attempts = record.attempts.max(1);
        }
        if info.status == Status::Complete && records.len() != info.trace.requests {
            tracing::warn!(
                "{}: it has {} records of {}, so the run counts as partial",
                records_path.display(),
                records.len(),
                info.trace.requests
            );
            info.status = Status::Partial;
        }
        Ok(Self { info, records, gpu: read_lines(&folder.join(GPU))? })
    }
}
