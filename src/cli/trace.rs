//! `warmlane trace`.

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Subcommand;

use super::console;
use super::trace_flags::{ReadFlags, ShapeFlags, WorkloadSpec, print_note, print_notes};
use super::values::count;
use crate::experiment::failure::Failure;
use crate::report::{trace_figure, trace_findings};
use crate::run::write_file;
use crate::trace::{self, Cut, Shaping, Stats, SynthKind, Trace};

#[derive(Debug, Subcommand)]
pub(super) enum Command {
    /// Show a trace's lengths, turns, think times and reuse
    #[command(after_help = "Example:\n  warmlane trace stats traffic.jsonl --figs results/trace")]
    Stats {
        /// Files and folders, read as one, or - for standard input
        #[arg(value_name = "PATH", required = true)]
        paths: Vec<PathBuf>,
        /// Print JSON instead of tables
        #[arg(long)]
        json: bool,
        /// Also draw them, as trace.svg and trace.png in this folder
        #[arg(long, value_name = "DIR")]
        figs: Option<PathBuf>,
        #[command(flatten)]
        read: ReadFlags,
    },
    /// Write a trace of any format in ours, shaped as asked
    #[command(
        after_help = "Example:\n  warmlane trace convert big.csv --sessions 40 --out small.jsonl.zst"
    )]
    Convert {
        /// Files and folders, read as one, or - for standard input
        #[arg(value_name = "PATH", required = true)]
        paths: Vec<PathBuf>,
        /// The file to write or replace, or - for standard output. A name ending in .gz or .zst compresses it
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        /// Seeds the shaping
        #[arg(long, value_name = "N", default_value_t = 0)]
        seed: u64,
        #[command(flatten)]
        shape: Box<ShapeFlags>,
        #[command(flatten)]
        read: ReadFlags,
    },
    /// Make a synthetic trace from statistics
    #[command(
        after_help = "Examples:\n  warmlane trace synth --sessions 60 --out synthetic.jsonl\n  warmlane trace synth --kind agents --out agents.jsonl.zst"
    )]
    Synth {
        /// The file to write or replace, or - for standard output. A name ending in .gz or .zst compresses it
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        /// The kind of traffic
        #[arg(long, value_name = "KIND", default_value = "study")]
        kind: SynthKind,
        /// Sessions [default: as --kind says]
        #[arg(long, value_name = "N", value_parser = count::<u32>(1..=1_000_000))]
        sessions: Option<u32>,
        /// With the other defaults, seed 0 gives the bundled trace
        #[arg(long, value_name = "N", default_value_t = 0)]
        seed: u64,
    },
}

impl Command {
    pub fn run(self) -> Result<(), Failure> {
        match self {
            Self::Stats { paths, json, figs, read } => {
                let name = WorkloadSpec::name_of(&paths);
                let stats = Stats::of(&read.read(&paths)?);
                stats.notes.iter().for_each(|note| print_note(note));
                figs.map(|folder| trace_figure(&name, &stats).save(&folder, "trace"))
                    .transpose()?;
                if json {
                    console::write_out(|out| {
                        serde_json::to_writer_pretty(&mut *out, &stats)?;
                        writeln!(out)
                    })
                } else {
                    console::print(trace_findings(&name, &stats))
                }
            }
            Self::Convert { paths, out, seed, shape, read } => {
                let mut inputs = paths.iter().filter_map(|path| path.canonicalize().ok());
                if out.canonicalize().is_ok_and(|out| inputs.any(|path| out.starts_with(path))) {
                    return Err(Failure::input(
                        "--out is the trace being read, or a file of it, which would be lost: choose another name",
                    ));
                }
                let shaping = Shaping { keep_empty: true, ..shape.shaping() };
                let trace = shaping.apply(read.read(&paths)?, seed)?;
                print_notes(&trace);
                if let Some(warning) = trace.cut.and_then(Cut::warning) {
                    tracing::warn!("{warning}");
                }
                save(&trace, &out)
            }
            Self::Synth { out, kind, sessions, seed } => save(&kind.make(sessions, seed)?, &out),
        }
    }
}

fn save(trace: &Trace, path: &Path) -> Result<(), Failure> {
    if path == Path::new("-") {
        return console::write_out(|out| trace::write(trace, out));
    }
    write_file(path, |out| match path.extension().and_then(|extension| extension.to_str()) {
        Some("gz") => {
            let mut packed = std::io::BufWriter::new(flate2::write::GzEncoder::new(
                out,
                flate2::Compression::default(),
            ));
            trace::write(trace, &mut packed)?;
            packed.into_inner().map_err(std::io::IntoInnerError::into_error)?.finish().map(drop)
        }
        Some("zst" | "zstd") => {
            let mut packed = zstd::Encoder::new(out, 0)?;
            trace::write(trace, &mut packed)?;
            packed.finish().map(drop)
        }
        _ => trace::write(trace, out),
    })?;
    tracing::info!(
        "wrote {} requests in {} sessions to {}",
        trace.requests.len(),
        trace.sessions.len(),
        path.display()
    );
    Ok(())
}
