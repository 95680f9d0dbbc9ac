//! How a running program can fail. Each message goes on from the program's command.

use std::io;
use std::process::ExitStatus;
use std::time::Duration;

pub(super) const MAX_LINE_BYTES: u64 = 1 << 20;
pub(super) const MOST_WORDS: usize = 256;
pub(super) const MAX_WORD_BYTES: usize = 32;

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("cannot be started: {0}")]
    NotStarted(io::Error),
    #[error("gave no answer in {0:?} (`timeout_secs`; it must flush each line)")]
    Silent(Duration),
    #[error("ended, with {0}")]
    Ended(ExitStatus),
    #[error("cannot be reached: {0}")]
    Unreachable(io::Error),
    #[error("wrote a line that is over the limit of {} MiB", MAX_LINE_BYTES >> 20)]
    LongLine,
    #[error("answered `{quoted}`, but {cause}")]
    Answered { quoted: String, cause: WrongAnswer },
}

#[derive(Debug, thiserror::Error)]
pub(super) enum WrongAnswer {
    #[error("that is not JSON, which has no NaN or Infinity: write any logs to standard error")]
    NotJson,
    #[error(transparent)]
    Shape(serde_json::Error),
    #[error("the scene was of request {0}: answer each scene once")]
    OtherRequest(u64),
    #[error("`scores` needs one for each of {0} workers")]
    Scores(usize),
    #[error("`send` is not the `id` of one of the scene's workers")]
    UnknownWorker,
    #[error("an answer needs either `send` or `hold`")]
    Undecided,
    #[error(
        "`decision` must be one of at most {MOST_WORDS} words, each of up to {MAX_WORD_BYTES} letters, digits and underscores"
    )]
    Decision,
}

impl From<serde_json::Error> for WrongAnswer {
    fn from(error: serde_json::Error) -> Self {
        if error.is_data() { Self::Shape(error) } else { Self::NotJson }
    }
}
