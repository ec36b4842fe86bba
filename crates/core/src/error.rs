//! The error type of all crates. Every message names the place and the cause.

/// The result of anything that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum Error {
    /// An argument, a setting or an input file is wrong. Nothing was queued.
    #[error("{0}")]
    Invalid(String),
    /// The request is well formed, but cannot run in this combination or on this machine.
    #[error("{0}")]
    Unsupported(String),
    /// Nothing moved for longer than the time-out. The message says who waited for whom.
    #[error("{0}")]
    Timeout(String),
    /// The driver, the operating system or another rank failed.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    /// A failure of the system while doing `what`.
    pub fn failed(what: impl std::fmt::Display, cause: impl std::fmt::Display) -> Self {
        Self::Failed(format!("{what}: {cause}"))
    }

    /// Bad input at `place`, such as a flag, or a file and a line.
    pub fn invalid(place: impl std::fmt::Display, cause: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("{place}: {cause}"))
    }
}
