//! Runs the binary in a scratch folder, and keeps servers alive for as long as a test needs them.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// Times that make a mock worker answer within milliseconds.
pub const QUICK_PROFILE: &str = "kv_tokens = 100000\nmax_model_len = 50000\nstep_tokens = 8192\n\
    max_sequences = 256\nfront = 0.001\nfront_per_token = 0\nstep = 0.001\ndecode_per_request = 0\n\
    decode_per_context_token = 0\nprefill_per_token = 1e-6\nprefill_per_token_squared = 0\n";

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            status: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

impl Outcome {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn failed(self, status: i32, cause: &str) -> Self {
        assert!(self.status == Some(status) && self.stderr.contains(cause), "`{cause}`: {self:?}");
        self
    }
}

/// A folder that commands run in, removed when dropped.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn text(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.text(name)).unwrap()
    }

    /// `arguments` is split as a shell would split it.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_warmlane"));
        command
            .args(shlex::split(arguments).unwrap())
            .current_dir(self.0.path())
            .env_remove("STATE_DIRECTORY")
            .env("XDG_STATE_HOME", self.path(".state"))
            .stdin(Stdio::null());
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("WARMLANE_"))
        {
            command.env_remove(name);
        }
        command
    }

    pub fn run(&self, arguments: &str) -> Outcome {
        self.command(arguments).output().unwrap().into()
    }

    #[track_caller]
    pub fn succeeds(&self, arguments: &str) -> Outcome {
        let outcome = self.run(arguments);
        assert_eq!(outcome.status, Some(0), "{arguments}: {}", outcome.stderr);
        outcome
    }

    #[track_caller]
    pub fn fails(&self, arguments: &str, status: i32, cause: &str) -> Outcome {
        let outcome = self.run(arguments);
        assert_eq!(outcome.status, Some(status), "{arguments}: {}", outcome.stderr);
        assert!(outcome.stderr.contains(cause), "{arguments}: {}", outcome.stderr);
        outcome
    }

    /// Starts mock workers on free ports. `flags` may name `quick.toml`, which is [`QUICK_PROFILE`].
    pub fn mocks(&self, workers: usize, flags: &str) -> Mocks {
        self.mocks_with_joiners(workers, 0, flags)
    }

    /// `flags` name a scenario in which this many more join.
    pub fn mocks_with_joiners(&self, workers: usize, joiners: usize, flags: &str) -> Mocks {
        self.write("quick.toml", QUICK_PROFILE);
        let mut command = self.command(&format!("mock --port 0 --workers {workers} {flags}"));
        let mut process = Process(command.stdout(Stdio::piped()).spawn().unwrap());
        let lines = BufReader::new(process.0.stdout.take().unwrap()).lines();
        let urls: Vec<String> = lines.take(workers + joiners).map(Result::unwrap).collect();
        assert_eq!(urls.len(), workers + joiners);
        Mocks { urls, process }
    }
}

/// Killed when dropped, so that a failed test leaves nothing running.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Mocks {
    pub urls: Vec<String>,
    process: Process,
}

impl Mocks {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process.0), signal).unwrap();
    }
}

/// The bytes of a real engine's reply.
pub fn captured(name: &str) -> String {
    std::fs::read_to_string(format!("{}/tests/captures/{name}", env!("CARGO_MANIFEST_DIR")))
        .unwrap()
}
