//! Fills a buffer with a repeating table, or counts where it differs from one, without leaving the device.

use bytemuck::{Pod, Zeroable};

use super::{Buffer, Stream};
use crate::error::Result;

/// How many separate counts of differences a comparison can add to.
pub const TALLIES: usize = 3;

/// The elements of `table`, from the `phase`-th on and round again.
#[derive(Clone)]
pub struct Pattern {
    pub table: Buffer,
    pub element_bytes: u64,
    pub phase: u64,
    /// Whether every bit is flipped.
    pub inverted: bool,
}

/// Mirrors `Pattern` in `kernels/support.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PatternArguments {
    address: u64,
    elements: u64,
    table_address: u64,
    flip: u64,
    period: u32,
    phase: u32,
    element_bytes: u32,
    unused: u32,
}

impl Stream {
    /// Queues the filling of `buffer`. On the host it waits for the stream, and then fills.
    pub(crate) fn fill(&mut self, buffer: &Buffer, pattern: &Pattern) -> Result<()> {
        if self.cuda().is_ok() {
            return self.launch_pattern(buffer, pattern, None);
        }
        self.synchronize()?;
        pattern.each_run(buffer, |run, wanted| match pattern.inverted {
            true => run.iter_mut().zip(wanted).for_each(|(byte, wanted)| *byte = !wanted),
            false => run.copy_from_slice(wanted),
        });
        Ok(())
    }

    /// Counts the elements that differ, for each `(buffer, pattern, tally)`, and returns the tallies.
    pub(crate) fn compare(&mut self, pairs: &[(Buffer, Pattern, usize)]) -> Result<[u64; TALLIES]> {
        let mut tallies = [0; TALLIES];
        // Allocating may wait for running kernels, so those of this stream must have ended.
        self.synchronize()?;
        if self.cuda().is_ok() {
            let counts = self.device().alloc(8 * TALLIES as u64)?;
            for (buffer, pattern, tally) in pairs {
                self.launch_pattern(buffer, pattern, Some(counts.slice(8 * *tally as u64, 8)?))?;
            }
            bytemuck::cast_slice_mut(&mut tallies).copy_from_slice(&self.read(&counts)?);
            return Ok(tallies);
        }
        for (buffer, pattern, tally) in pairs {
            let (size, flip) = (pattern.element_bytes as usize, if pattern.inverted { 0xff } else { 0 });
            pattern.each_run(buffer, |run, wanted| {
                if pattern.inverted || run != wanted {
                    let differs = |(found, wanted): &(&[u8], &[u8])| {
                        found.iter().zip(*wanted).any(|(a, b)| *a != b ^ flip)
                    };
                    tallies[*tally] +=
                        run.chunks(size).zip(wanted.chunks(size)).filter(differs).count() as u64;
                }
            });
        }
        Ok(tallies)
    }

    fn launch_pattern(&mut self, buffer: &Buffer, pattern: &Pattern, tally: Option<Buffer>) -> Result<()> {
        const THREADS: u32 = 512;
        let (elements, period) = (buffer.bytes() / pattern.element_bytes, pattern.period());
        if elements == 0 {
            return Ok(());
        }
        for used in [buffer, &pattern.table].into_iter().chain(&tally) {
            self.keep(used.memory().0);
        }
        let arguments = PatternArguments {
            address: buffer.address(),
            elements,
            table_address: pattern.table.address(),
            flip: if pattern.inverted { u64::MAX } else { 0 },
            period: period as u32,
            phase: (pattern.phase % period) as u32,
            element_bytes: pattern.element_bytes as u32,
            unused: 0,
        };
        let stream = self.cuda()?;
        let support = stream.gpu().support()?;
        let blocks =
            elements.div_ceil(4 * u64::from(THREADS)).min(4 * u64::from(stream.gpu().multiprocessors)) as u32;
        let (arguments, tally) =
            (bytemuck::bytes_of(&arguments), tally.map(|tally| tally.address().to_ne_bytes()));
        // SAFETY: the arguments are the kernels', and they stay inside buffers that the stream now keeps.
        unsafe {
            match tally {
                Some(tally) => stream.launch(support.compare, blocks, THREADS, 0, &[arguments, &tally]),
                None => stream.launch(support.fill, blocks, THREADS, 0, &[arguments]),
            }
        }
    }
}

impl Pattern {
    fn period(&self) -> u64 {
        self.table.bytes() / self.element_bytes
    }

    /// Pairs each run of a host buffer with the part of the table that belongs there.
    fn each_run(&self, buffer: &Buffer, mut visit: impl FnMut(&mut [u8], &[u8])) {
        assert!(buffer.ordinal().is_none() && self.table.ordinal().is_none());
        // SAFETY: both are live host allocations, the table is no part of the buffer, and the stream that
        // uses the buffer is idle.
        let (bytes, table) = unsafe {
            (
                std::slice::from_raw_parts_mut(buffer.address() as *mut u8, buffer.bytes() as usize),
                std::slice::from_raw_parts(self.table.address() as *const u8, self.table.bytes() as usize),
            )
        };
        let start = (self.phase % self.period() * self.element_bytes) as usize;
        let (first, rest) = bytes.split_at_mut(bytes.len().min(table.len() - start));
        visit(first, &table[start..start + first.len()]);
        rest.chunks_mut(table.len()).for_each(|run| visit(run, &table[..run.len()]));
    }
}
