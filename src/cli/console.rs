//! Tables to standard output; progress, warnings and logs to standard error.

use std::backtrace::Backtrace;
use std::fmt::{self, Display};
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, field::Visit};

use crate::experiment::failure::Failure;
use crate::report::Findings;
use crate::report::table::printable;
use crate::runtime::line_queue::{LineQueue, write_whole_lines};

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
/// Once it is set, standard error is written only through it, so that a stuck reader stops nothing.
static STDERR_QUEUE: OnceLock<LineQueue> = OnceLock::new();

const MOST_QUEUED_BYTES: usize = 1 << 20;
const LAST_LINES: Duration = Duration::from_secs(1);

pub(super) fn print(text: impl Display) -> Result<(), Failure> {
    write_out(|out| write!(out, "{text}"))
}

pub(super) fn write_out(
    write: impl FnOnce(&mut io::BufWriter<io::StdoutLock<'static>>) -> io::Result<()>,
) -> Result<(), Failure> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    check_written(write(&mut out).and_then(|()| out.flush()))
}

/// Judges a write to standard output. A reader that has seen enough, as `head` does, is no failure.
pub(super) fn check_written(outcome: io::Result<()>) -> Result<(), Failure> {
    match outcome {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::Input(format!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

pub(super) fn note(text: impl Display) {
    let lines: Vec<String> = text.to_string().lines().map(printable).collect();
    let text = lines.join("\n") + "\n";
    match STDERR_QUEUE.get() {
        Some(queue) => queue.push(text.as_bytes()),
        None => drop(BARS.suspend(|| io::stderr().write_all(text.as_bytes()))),
    }
}

/// Gives queued lines a little time to be written, before the process ends.
pub(super) fn flush() {
    STDERR_QUEUE.get().inspect(|queue| queue.flush(LAST_LINES));
}

pub(super) fn show(findings: &Findings, written_to: Option<&Path>) -> Result<(), Failure> {
    print(findings)?;
    findings.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    written_to.inspect(|path| note(format_args!("wrote {}", path.display())));
    Ok(())
}

/// Drawn only on a terminal.
pub(super) fn progress_bar(requests: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} requests, {elapsed}");
    let bar = ProgressBar::new(requests as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    BARS.add(bar.with_finish(ProgressFinish::AndClear))
}

/// Prints an event's message alone, as a command-line tool does.
struct Plain;

impl<S: Subscriber> Layer<S> for Plain {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        struct Message(String);
        impl Visit for Message {
            fn record_debug(&mut self, field: &tracing::field::Field, value: &dyn fmt::Debug) {
                if field.name() == "message" {
                    self.0 = format!("{value:?}");
                }
            }
        }
        let mut message = Message(String::new());
        event.record(&mut message);
        let label = if *event.metadata().level() <= Level::WARN { "warning: " } else { "" };
        note(format_args!("{label}{}", message.0));
    }
}

/// What the proxy inside an experiment would log is in the records already.
pub(super) fn log_for_people() {
    let ours = Targets::new()
        .with_target("warmlane", Level::INFO)
        .with_target("warmlane::proxy", LevelFilter::OFF);
    tracing_subscriber::registry().with(Plain).with(ours).init();
}

/// Returns the queue that the lines go through.
pub(super) fn log_for_operators(level: Level, json: bool) -> io::Result<LineQueue> {
    let write = |lines: &[u8]| write_whole_lines(io::stderr(), lines);
    let queue = LineQueue::start("stderr", MOST_QUEUED_BYTES, Duration::ZERO, write)?;
    let queue = STDERR_QUEUE.get_or_init(|| queue);
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!(backtrace = %Backtrace::capture(), "{panic}");
        // The main thread's panic ends the process.
        if std::thread::current().name() == Some("main") {
            flush();
        }
    }));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(move || queue)
        .with_target(false)
        .log_internal_errors(false);
    let lines = if json { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
    // Other crates' logs could hold headers or bodies.
    tracing_subscriber::registry()
        .with(lines)
        .with(Targets::new().with_target("warmlane", level))
        .init();
    Ok(queue.clone())
}
