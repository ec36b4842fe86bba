//! The most and the least that an operation can ask for.

use super::MAX_CHANNELS;
use crate::{Error, Result};

/// Ranks of a job, and so also its processes.
pub const MAX_RANKS: u32 = 16_384;
/// The native engine looks at every pair of ranks when it connects them.
pub const MAX_NATIVE_RANKS: u32 = 1024;
/// Every rank of an all-to-all-v holds a count for every pair.
pub const MAX_MATRIX_RANKS: u32 = 1024;
/// Operations in one group.
pub const MAX_AGGREGATE: u32 = 1024;
/// Threads in a block: a worker warp beside the prefetch and signal warps.
pub const MIN_THREADS: u32 = 96;
/// Threads in a block. At this size a thread has 96 registers, which hold sixteen 16-byte loads.
pub const MAX_THREADS: u32 = 640;

pub fn check_channels(channels: u64) -> Result<u32> {
    within("channels", channels, 1, MAX_CHANNELS.into()).map(|()| channels as u32)
}

pub fn check_threads(threads: u64) -> Result<u32> {
    within("threads", threads, MIN_THREADS.into(), MAX_THREADS.into())?;
    if !threads.is_multiple_of(32) {
        return Err(Error::Invalid(format!("{threads} threads are not whole warps of 32")));
    }
    Ok(threads as u32)
}

/// `what` is a plural, such as `ranks`.
pub fn within(what: &str, value: u64, least: u64, most: u64) -> Result<()> {
    if !(least..=most).contains(&value) {
        return Err(Error::Invalid(format!("{value} {what} are outside the limits of {least} to {most}")));
    }
    Ok(())
}
