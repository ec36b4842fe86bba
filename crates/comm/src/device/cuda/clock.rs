//! Compares a GPU's clock with the host's.

use std::ffi::c_void;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use collbench_core::Result;
use collbench_core::event::{Clock, ClockSample, Correction, Offset, now_ns};
use collbench_core::threads::lock;

use super::pool::PinnedWords;
use super::{Gpu, driver};

/// The clocks drift by some microseconds a second.
const LIFETIME_NS: u64 = 200_000_000;
const READINGS: usize = 200;
/// The kernel that tells the time stops by itself after this.
const TELLING_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) struct ClockSamples {
    first: ClockSample,
    last: ClockSample,
    /// 1,024 ns on Ampere and 32 on Hopper, unless a profiler has changed it.
    tick_ns: u64,
}

impl Gpu {
    /// What to add to the GPU's clock to get the host's, as of the last [`Gpu::compare_clocks`].
    pub fn clock_offset_ns(&self) -> u64 {
        lock(&self.clock).map_or(0, |known| known.last.offset.ns as u64)
    }

    /// That offset, with the error that it has by now.
    pub fn clock_correction(&self, rank: u32) -> Option<Correction> {
        let ClockSamples { first, last, tick_ns } = (*lock(&self.clock))?;
        let drift = last.drift_since(first);
        Some(Correction {
            rank,
            clock: Clock::Gpu,
            offset: last.offset.held_for(now_ns() - last.at_ns, drift),
            drift,
            tick_ns: Some(tick_ns),
        })
    }

    /// Finds the clocks' offset, unless that was done a moment ago.
    pub fn compare_clocks(&'static self) -> Result<()> {
        let _alone = lock(&self.comparing_clocks);
        let known = *lock(&self.clock);
        if known.is_none_or(|known| now_ns() - known.last.at_ns >= LIFETIME_NS) {
            let (offset, tick_ns) = self.measure_offset()?;
            let last = ClockSample { offset, at_ns: now_ns() };
            *lock(&self.clock) =
                Some(ClockSamples { first: known.map_or(last, |known| known.first), last, tick_ns });
        }
        Ok(())
    }

    /// The host sees each of the GPU's times after it was taken, and the GPU takes its last after the host has told
    /// it to stop. The first bound is the best of many readings, so it is the estimate; the second gives the error.
    /// The clock's tick comes with it.
    fn measure_offset(&'static self) -> Result<(Offset, u64)> {
        let words = PinnedWords::new(self)?;
        let [time, stop, tick] = words.get();
        let mut arguments = [words.address, TELLING_TIME.as_nanos() as u64];
        let mut pointers = arguments.each_mut().map(|argument| std::ptr::from_mut(argument).cast::<c_void>());
        let (kernel, pointers, stream) =
            (self.support()?.tell_time.function.0, pointers.as_mut_ptr(), self.copy_stream());
        let began = Instant::now();
        // SAFETY: these are the kernel's parameters, and the words outlive the wait below. It runs on the
        // stream for copies, because one more stream could come to share a hardware queue with a rank's.
        unsafe {
            driver!(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, pointers, std::ptr::null_mut()))?
        };
        let told_ns = || time.load(Ordering::Acquire);
        let read = || {
            Some(told_ns()).filter(|&gpu_ns| gpu_ns != 0).map(|gpu_ns| now_ns().wrapping_sub(gpu_ns) as i64)
        };
        let readings = std::iter::repeat_with(read).take_while(|_| began.elapsed() < TELLING_TIME);
        let most = readings.flatten().take(READINGS).min();
        let stopped_ns = now_ns();
        stop.store(1, Ordering::Release);
        // SAFETY: that stream is never destroyed.
        unsafe { driver!(cuStreamSynchronize(stream))? };
        let most = most.or_else(read).unwrap_or_default();
        let least = stopped_ns.wrapping_sub(told_ns()) as i64;
        let tick_ns = tick.load(Ordering::Acquire);
        Ok((Offset { ns: most, error_ns: most.abs_diff(least) + tick_ns }, tick_ns))
    }
}
