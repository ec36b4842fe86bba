//! NCCL's environment variables: those that the native engine follows, and a record of all of them.

mod text;

use std::collections::BTreeMap;

pub use text::read_text;

use crate::collective::size;
use crate::error::{Error, Result};

/// The sizes of a connection's FIFO under each protocol, in bytes.
pub const SIMPLE_FIFO_BYTES: &str = "NCCL_BUFFSIZE";
pub const LL_FIFO_BYTES: &str = "NCCL_LL_BUFFSIZE";
pub const LL128_FIFO_BYTES: &str = "NCCL_LL128_BUFFSIZE";
/// The threads of a block, unless `--threads` is given.
pub const THREADS: &str = "NCCL_NTHREADS";

const FOLLOWED: [&str; 4] = [SIMPLE_FIFO_BYTES, LL_FIFO_BYTES, LL128_FIFO_BYTES, THREADS];

/// The `NCCL_*` variables. No others are kept, since they may hold secrets.
#[derive(Clone, Debug, Default)]
pub struct Settings(BTreeMap<String, String>);

impl Settings {
    pub fn from_environment() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            (name.to_string_lossy().into(), value.to_string_lossy().into())
        };
        Self(
            std::env::vars_os()
                .map(text)
                .filter(|(name, _): &(String, String)| name.starts_with("NCCL_"))
                .collect(),
        )
    }

    /// A numeric setting that has passed `check`, if it is set. As in NCCL, an empty value and -2 mean unset.
    pub fn number<T>(&self, name: &str, check: impl FnOnce(u64) -> Result<T>) -> Result<Option<T>> {
        let value = self.0.get(name).filter(|value| !matches!(value.trim(), "" | "-2"));
        value
            .map(|value| size::parse(value).and_then(check))
            .transpose()
            .map_err(|cause| Error::invalid(name, cause))
    }

    /// Each variable's name and value, and whether the native engine follows it.
    pub fn all(&self) -> impl Iterator<Item = (&str, &str, bool)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str(), FOLLOWED.contains(&name.as_str())))
    }
}
