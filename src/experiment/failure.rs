//! Why a command could not do its job, and whose fault that was.

use crate::gpu::NoSuchGpu;
use crate::load::DiscoveryError;
use crate::mock::MockError;
use crate::run::FileError;
use crate::trace::{ReadError, ShapeError};
use crate::transport::{BindError, TlsError};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    /// Wrong flags or files.
    #[error("{0}")]
    Input(String),
    /// Anything that a server caused.
    #[error("{0}")]
    Server(String),
    #[error("interrupted")]
    Interrupted,
}

impl Failure {
    pub fn input(cause: impl ToString) -> Self {
        Self::Input(cause.to_string())
    }

    pub fn cannot_start(cause: std::io::Error) -> Self {
        Self::Server(format!("cannot start a thread or a runtime: {cause}"))
    }

    /// How a command ends once its results are written.
    pub fn unless_clean(failed_requests: usize, interrupted: bool) -> Result<(), Self> {
        match failed_requests {
            _ if interrupted => Err(Self::Interrupted),
            0 => Ok(()),
            _ => Err(Self::Server(format!("{failed_requests} requests failed"))),
        }
    }

    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Server(_) => 1,
            Self::Input(_) => 2,
            Self::Interrupted => 130,
        }
    }
}

macro_rules! input_failures {
    ($($error:ty),*) => {$(
        impl From<$error> for Failure {
            fn from(error: $error) -> Self {
                Self::input(error)
            }
        }
    )*};
}

input_failures!(FileError, ReadError, ShapeError, BindError, TlsError, NoSuchGpu);

impl From<MockError> for Failure {
    fn from(error: MockError) -> Self {
        Self::Server(error.to_string())
    }
}

impl From<DiscoveryError> for Failure {
    fn from(error: DiscoveryError) -> Self {
        match error {
            DiscoveryError::UnknownModel { .. } => Self::input(error),
            DiscoveryError::NotReady(..) | DiscoveryError::NeedsKey(..) => {
                Self::Server(error.to_string())
            }
        }
    }
}
