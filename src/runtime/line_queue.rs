//! Log lines on their way to a file or a pipe, which may be slow or stuck.
//!
//! Whoever logs only copies bytes. A thread writes them in batches, since waking it for each line
//! would cost a small request a tenth of its time. Lines that find the queue full are dropped.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// A write of up to this much to a pipe is never mixed with another writer's.
const ATOMIC_WRITE_BYTES: usize = 4096;

#[derive(Debug, Default)]
struct Backlog {
    lines: Vec<u8>,
    is_writing: bool,
}

#[derive(Debug, Default)]
struct Shared {
    backlog: Mutex<Backlog>,
    changed: Condvar,
    dropped: AtomicU64,
}

#[derive(Debug, Clone)]
pub(crate) struct LineQueue {
    shared: Arc<Shared>,
    most_bytes: usize,
}

impl LineQueue {
    /// `write` is given whole lines. After each batch, the next gathers for `pause`.
    pub fn start(
        name: &str,
        most_bytes: usize,
        pause: Duration,
        mut write: impl FnMut(&[u8]) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let queue = Self { shared: Arc::default(), most_bytes };
        let shared = queue.shared.clone();
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            let mut batch = Vec::new();
            loop {
                let mut backlog = shared.backlog.lock();
                shared.changed.wait_while(&mut backlog, |backlog| backlog.lines.is_empty());
                std::mem::swap(&mut backlog.lines, &mut batch);
                backlog.is_writing = true;
                drop(backlog);
                if write(&batch).is_err() {
                    let lines = memchr::memchr_iter(b'\n', &batch).count();
                    shared.dropped.fetch_add(lines as u64, Ordering::Relaxed);
                }
                batch.clear();
                shared.backlog.lock().is_writing = false;
                shared.changed.notify_all();
                std::thread::sleep(pause);
            }
        })?;
        Ok(queue)
    }

    /// Takes a line with its line end, and never waits.
    pub fn push(&self, line: &[u8]) {
        let mut backlog = self.shared.backlog.lock();
        if backlog.lines.len() >= self.most_bytes {
            self.shared.dropped.fetch_add(1, Ordering::Relaxed);
            return;
        }
        backlog.lines.extend_from_slice(line);
        drop(backlog);
        self.shared.changed.notify_all();
    }

    /// Waits for the lines so far to be written, but no longer than `limit`.
    pub fn flush(&self, limit: Duration) {
        let is_behind = |backlog: &mut Backlog| backlog.is_writing || !backlog.lines.is_empty();
        self.shared.changed.wait_while_for(&mut self.shared.backlog.lock(), is_behind, limit);
    }

    /// The lines that found the queue full, or could not be written.
    pub fn dropped(&self) -> u64 {
        self.shared.dropped.load(Ordering::Relaxed)
    }
}

/// Each write must be one whole line, as those of `tracing_subscriber` are.
impl Write for &LineQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes so that lines stay whole where standard output and standard error share a pipe.
pub(crate) fn write_whole_lines(mut out: impl Write, mut lines: &[u8]) -> io::Result<()> {
    while !lines.is_empty() {
        let fitting = memchr::memrchr(b'\n', &lines[..lines.len().min(ATOMIC_WRITE_BYTES)]);
        let (piece, rest) = lines.split_at(fitting.map_or(lines.len(), |end| end + 1));
        out.write_all(piece)?;
        lines = rest;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn lines_are_dropped_and_counted_while_the_writer_is_stuck_and_flow_again_after() {
        let (written, batches) = mpsc::channel();
        let (unblock, blocked) = mpsc::channel::<()>();
        let queue = LineQueue::start("test", 4, Duration::ZERO, move |lines| {
            written.send(lines.to_vec()).unwrap();
            let _ = blocked.recv();
            Ok(())
        });
        let queue = queue.unwrap();
        queue.push(b"a\n");
        assert_eq!(batches.recv().unwrap(), b"a\n");
        [b"b\n", b"c\n", b"d\n", b"e\n"].iter().for_each(|line| queue.push(*line));
        queue.flush(Duration::from_millis(1));
        drop(unblock);
        assert_eq!((batches.recv().unwrap(), queue.dropped()), (b"b\nc\n".to_vec(), 2));
    }

    #[test]
    fn lines_that_cannot_be_written_count_as_dropped() {
        let full = |_: &[u8]| Err(io::ErrorKind::StorageFull.into());
        let queue = LineQueue::start("test", 100, Duration::ZERO, full).unwrap();
        (0..3).for_each(|_| queue.push(b"line\n"));
        queue.flush(Duration::from_secs(60));
        assert_eq!(queue.dropped(), 3);
    }
}
