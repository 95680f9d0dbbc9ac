//! `--access-log`: a line of JSON for every request.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::append_file::AppendFile;
use super::key::RecordKey;
use super::summary::Summary;
use crate::proxy::request::{Milestone, Observer, RequestRecord};
use crate::proxy::supervisor::Supervisor;
use crate::runtime::line_queue::{LineQueue, write_whole_lines};

/// About 7,000 lines.
const MOST_QUEUED_BYTES: usize = 4 << 20;
const GATHERING: Duration = Duration::from_millis(20);
const LAST_LINES: Duration = Duration::from_secs(1);
const USUAL_LINE_BYTES: usize = 768;

/// With no file, it is standard output.
pub(crate) struct AccessLogFile(Option<AppendFile>);

impl AccessLogFile {
    /// `-` is standard output.
    pub fn open(path: &Path) -> io::Result<Self> {
        let open = || AppendFile::open(path, "log requests to", Box::new(|_| Ok(())));
        (path != "-").then(open).transpose().map(Self)
    }
}

pub(super) struct AccessLog {
    pub lines: LineQueue,
    key: Arc<RecordKey>,
}

impl AccessLog {
    pub fn start(
        mut file: AccessLogFile,
        key: Arc<RecordKey>,
        supervisor: &Supervisor,
    ) -> io::Result<Self> {
        let guard = supervisor.guard("the access log");
        let write = move |lines: &[u8]| {
            let _kept_by_the_thread = &guard;
            match &mut file.0 {
                Some(file) => file.append(lines),
                None => write_whole_lines(io::stdout(), lines),
            }
        };
        Ok(Self {
            lines: LineQueue::start("access-log", MOST_QUEUED_BYTES, GATHERING, write)?,
            key,
        })
    }

    pub fn flush(&self) {
        self.lines.flush(LAST_LINES);
    }
}

impl Observer for AccessLog {
    fn observe(&self, milestone: Milestone<'_>, record: &RequestRecord) {
        if let Milestone::Ended(_) = milestone {
            let mut line = Vec::with_capacity(USUAL_LINE_BYTES);
            if serde_json::to_writer(&mut line, &Summary::of(record, &self.key)).is_ok() {
                line.push(b'\n');
                self.lines.push(&line);
            }
        }
    }
}
