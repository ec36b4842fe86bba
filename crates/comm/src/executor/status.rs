//! The words through which the host and running lanes reach each other: abort, heartbeat and stall reports.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use collbench_core::Result;
use collbench_schedule::flat::Awaited;

use crate::device::{Device, Memory};

/// Lanes beyond this many share their places for reports.
pub(super) const REPORTING_LANES: u64 = 1024;

/// Ends every wait of every lane that is given it, on the host and on all GPUs. It is never lowered.
#[derive(Clone)]
pub struct DeviceAbortFlag(Arc<Memory>);

/// One rank's words. The heartbeat comes first, and then two reports for each lane: what it was waiting for
/// before a step, and what it was polling during one.
pub struct DeviceStatus {
    pub abort: DeviceAbortFlag,
    words: Arc<Memory>,
    /// Set by the first kernel that gives up.
    dead: Arc<Memory>,
}

impl DeviceAbortFlag {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self(Memory::shared_with(device, 8)?))
    }

    pub fn raise(&self) {
        self.0.word(0).store(1, Ordering::Release);
    }

    pub fn is_raised(&self) -> bool {
        self.0.word(0).load(Ordering::Acquire) != 0
    }
}

impl DeviceStatus {
    pub fn new(device: &Device, abort: DeviceAbortFlag) -> Result<Self> {
        Ok(Self {
            abort,
            words: Memory::shared_with(device, 8 * (1 + 2 * REPORTING_LANES))?,
            dead: Memory::on(device, 8)?,
        })
    }

    /// Changes as long as lanes finish steps.
    pub fn heartbeat(&self) -> &AtomicU64 {
        self.words.word(0)
    }

    /// What the lanes that gave up were waiting for. A poll during a step is older than a wait before one.
    pub fn stalls(&self) -> BTreeSet<Awaited> {
        let read = |lane, during| Awaited::from_code(self.report(lane, during).load(Ordering::Acquire));
        (0..REPORTING_LANES).filter_map(|lane| read(lane, true).or(read(lane, false))).collect()
    }

    pub(super) fn report(&self, lane: u64, during_step: bool) -> &AtomicU64 {
        self.words.word(8 * (1 + 2 * (lane % REPORTING_LANES) + u64::from(during_step)))
    }

    /// The addresses of the abort flag, of these words and of the dead flag.
    pub(super) fn addresses(&self) -> [u64; 3] {
        [&self.abort.0, &self.words, &self.dead].map(|memory| memory.address())
    }
}
