//! A child process that is written lines and read lines, and never waited on for ever.

use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use serde::Serialize;

use super::fault::{Fault, MAX_LINE_BYTES};

/// How long one whose input has ended has to write its own files.
const TIME_TO_EXIT: Duration = Duration::from_secs(2);

/// Its standard input and output are one socket, since a pipe has no timeouts.
pub(super) struct Process {
    child: Child,
    input: BufWriter<UnixStream>,
    output: BufReader<UnixStream>,
    timeout: Duration,
    /// Its process group, until that has been killed. The id may then be given to another.
    group: Option<Pid>,
}

impl Process {
    /// `command` is not empty.
    pub fn start(command: &[String], folder: &Path, timeout: Duration) -> Result<Self, Fault> {
        let start = || {
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_read_timeout(Some(timeout))?;
            ours.set_write_timeout(Some(timeout))?;
            let input = BufWriter::with_capacity(1 << 16, ours.try_clone()?);
            let folder = std::path::absolute(folder.join("."))?;
            let name = &command[0];
            let child =
                Command::new(if name.contains('/') { folder.join(name) } else { name.into() })
                    .args(&command[1..])
                    .current_dir(folder)
                    // Otherwise the order of a set of strings differs from run to run.
                    .env("PYTHONHASHSEED", "0")
                    // Ctrl-C is for us, and would look like a crash.
                    .process_group(0)
                    .stdin(OwnedFd::from(theirs.try_clone()?))
                    .stdout(OwnedFd::from(theirs))
                    .spawn()?;
            let group = Some(Pid::from_child(&child));
            Ok(Self { child, group, input, output: BufReader::new(ours), timeout })
        };
        start().map_err(Fault::NotStarted)
    }

    /// It may be kept until the next `answer`, which saves a switch of processes for each event.
    pub fn tell(&mut self, message: &impl Serialize) -> Result<(), Fault> {
        let written = serde_json::to_writer(&mut self.input, message).map_err(io::Error::from);
        written.and_then(|()| self.input.write_all(b"\n")).map_err(|error| self.fault_of(error))
    }

    pub fn answer(&mut self) -> Result<Vec<u8>, Fault> {
        let mut line = Vec::new();
        self.input.flush().map_err(|error| self.fault_of(error))?;
        let read = self.output.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
        match read.map_err(|error| self.fault_of(error))? as u64 {
            0 => Err(self.fault_of(ErrorKind::UnexpectedEof.into())),
            MAX_LINE_BYTES => Err(Fault::LongLine),
            _ => Ok(line),
        }
    }

    /// Ends the process. One that has closed its end by exiting keeps its own status.
    fn fault_of(&mut self, error: io::Error) -> Fault {
        self.kill();
        if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) {
            return Fault::Silent(self.timeout);
        }
        self.child.wait().map_or(Fault::Unreachable(error), Fault::Ended)
    }

    /// Also whatever it started, since the command may be only a wrapper.
    pub fn kill(&mut self) {
        if let Some(group) = self.group.take() {
            let _ = kill_process_group(group, Signal::KILL);
        }
        // It may have left the group.
        let _ = self.child.kill();
        let _ = self.output.get_ref().shutdown(Shutdown::Both);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.input.flush();
        let _ = self.output.get_ref().shutdown(Shutdown::Write);
        let _ = self.output.get_ref().set_read_timeout(Some(TIME_TO_EXIT));
        let _ = io::copy(&mut self.output.by_ref().take(MAX_LINE_BYTES), &mut io::sink());
        self.kill();
        let _ = self.child.wait();
    }
}
