//! Fills a buffer with a repeating table, or counts where it differs from one, without leaving the device.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use collbench_core::Result;

use super::{Buffer, Memory, Stream};

/// How many separate counts of differences a comparison can add to.
pub const TALLIES: usize = 3;
/// The length of `Patterns` in `kernels/support.cu`.
const PATTERNS_PER_LAUNCH: usize = 16;
const THREADS: u32 = 512;

/// The elements of `table`, from the `phase`-th on and round again.
///
/// Its functions run between timed launches, so they check and reserve nothing. They share this contract:
/// - Every buffer and table is on the stream's device, and starts at a multiple of the element's size.
/// - A table has at least one element, and fewer than 2³².
/// - Until the stream is next synchronized, nothing on another stream writes the buffers or the tables.
#[derive(Clone)]
pub struct Pattern {
    /// One period.
    pub table: Buffer,
    /// 1, 2, 4 or 8.
    pub element_bytes: u64,
    /// The table's element that comes first.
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
    element_bytes: u16,
    tally: u16,
    blocks: u32,
}

impl Pattern {
    /// Queues the filling of buffers. On the host it waits for the stream, and then fills.
    ///
    /// # Safety
    /// The contract of [`Pattern`] must hold. Also, nothing on another stream may read the buffers, and none may
    /// overlap another or a table.
    pub unsafe fn fill(stream: &mut Stream, pairs: &[(Buffer, Pattern)]) -> Result<()> {
        if stream.cuda().is_ok() {
            return Self::launch(stream, pairs.iter().map(|(buffer, pattern)| (buffer, pattern, 0)), None);
        }
        stream.synchronize()?;
        for (buffer, pattern) in pairs {
            // SAFETY: the stream is idle, and the caller vouches that nothing else uses the buffer.
            let bytes = unsafe { &mut *host_bytes(buffer) };
            pattern.each_run(bytes.len(), |at, wanted| match (&mut bytes[at], pattern.inverted) {
                (run, true) => run.iter_mut().zip(wanted).for_each(|(byte, wanted)| *byte = !wanted),
                (run, false) => run.copy_from_slice(wanted),
            });
        }
        Ok(())
    }

    /// Counts the elements that differ, for each `(buffer, pattern, tally)`, and returns the tallies.
    ///
    /// # Safety
    /// The contract of [`Pattern`] must hold, and every tally must be below [`TALLIES`].
    pub unsafe fn compare(stream: &mut Stream, pairs: &[(Buffer, Pattern, usize)]) -> Result<[u64; TALLIES]> {
        let mut tallies = [0; TALLIES];
        // Allocating may wait for running kernels, so those of this stream must have ended.
        stream.synchronize()?;
        if stream.cuda().is_ok() {
            let counts = Memory::shared_with(stream.device(), size_of_val(&tallies) as u64)?;
            stream.keep(&counts);
            let triples = pairs.iter().map(|(buffer, pattern, tally)| (buffer, pattern, *tally));
            Self::launch(stream, triples, Some(counts.address()))?;
            stream.synchronize()?;
            counts.read(0, bytemuck::cast_slice_mut(&mut tallies))?;
            return Ok(tallies);
        }
        for (buffer, pattern, tally) in pairs {
            let (size, flip) = (pattern.element_bytes as usize, if pattern.inverted { 0xff } else { 0 });
            // SAFETY: the stream is idle, and the caller vouches that nothing else writes the buffer.
            let bytes = unsafe { &*host_bytes(buffer) };
            pattern.each_run(bytes.len(), |at, wanted| {
                let run = &bytes[at];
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

    /// The address of the first element that differs, in the first buffer that has one. It halves the range with
    /// [`Pattern::compare`], so buffers that are right cost no more for it.
    ///
    /// # Safety
    /// As for [`Pattern::compare`].
    pub unsafe fn first_difference(
        stream: &mut Stream,
        mut pairs: &[(Buffer, Pattern, usize)],
    ) -> Result<Option<u64>> {
        let mut differ = |pairs: &[(Buffer, Pattern, usize)]| {
            // SAFETY: these are parts of what the caller vouches for.
            unsafe { Self::compare(stream, pairs) }.map(|tallies| tallies != [0; TALLIES])
        };
        while pairs.len() > 1 {
            let (front, back) = pairs.split_at(pairs.len() / 2);
            pairs = if differ(front)? { front } else { back };
        }
        let [(buffer, pattern, _)] = pairs else { return Ok(None) };
        let size = pattern.element_bytes;
        let part = |first: u64, count: u64| -> Result<_> {
            let pattern = Pattern { phase: pattern.phase + first, ..pattern.clone() };
            Ok([(buffer.slice(first * size, count * size)?, pattern, 0)])
        };
        let (mut first, mut count) = (0, buffer.bytes() / size);
        while count > 1 {
            let half = count / 2;
            (first, count) =
                if differ(&part(first, half)?)? { (first, half) } else { (first + half, count - half) };
        }
        Ok(differ(&part(first, count)?)?.then(|| buffer.address() + first * size))
    }

    /// Compares if there are `tallies` to count in, and otherwise fills.
    fn launch<'a>(
        stream: &mut Stream,
        triples: impl Iterator<Item = (&'a Buffer, &'a Pattern, usize)>,
        tallies: Option<u64>,
    ) -> Result<()> {
        let gpu = stream.cuda()?.gpu();
        let mut described = Vec::new();
        for (buffer, pattern, tally) in triples.filter(|(buffer, ..)| buffer.bytes() > 0) {
            stream.keep(buffer.memory().0);
            stream.keep(pattern.table.memory().0);
            described.push(pattern.arguments(buffer, tally, 4 * gpu.multiprocessors));
        }
        let (stream, support) = (stream.cuda()?, gpu.support()?);
        for some in described.chunks(PATTERNS_PER_LAUNCH) {
            let mut patterns = [PatternArguments::zeroed(); PATTERNS_PER_LAUNCH];
            patterns[..some.len()].copy_from_slice(some);
            let (patterns, blocks) =
                (bytemuck::bytes_of(&patterns), some.iter().map(|each| each.blocks).sum());
            // SAFETY: the arguments are the kernels', and they stay inside memory that the stream now keeps.
            unsafe {
                match tallies.map(u64::to_ne_bytes) {
                    Some(tallies) => {
                        stream.launch(support.compare, blocks, THREADS, 0, &[patterns, &tallies])?
                    }
                    None => stream.launch(support.fill, blocks, THREADS, 0, &[patterns])?,
                }
            }
        }
        Ok(())
    }

    fn period(&self) -> u64 {
        self.table.bytes() / self.element_bytes
    }

    fn arguments(&self, buffer: &Buffer, tally: usize, most_blocks: u32) -> PatternArguments {
        let elements = buffer.bytes() / self.element_bytes;
        PatternArguments {
            address: buffer.address(),
            elements,
            table_address: self.table.address(),
            flip: if self.inverted { u64::MAX } else { 0 },
            period: self.period() as u32,
            phase: (self.phase % self.period()) as u32,
            element_bytes: self.element_bytes as u16,
            tally: tally as u16,
            blocks: elements.div_ceil(4 * u64::from(THREADS)).clamp(1, most_blocks.into()) as u32,
        }
    }

    /// Cuts `bytes` of a host buffer into runs, each with the part of the table that belongs there.
    fn each_run(&self, bytes: usize, mut visit: impl FnMut(Range<usize>, &[u8])) {
        // SAFETY: the callers vouch that nothing writes the table.
        let table = unsafe { &*host_bytes(&self.table) };
        let (mut at, mut rest) = (0, &table[(self.phase % self.period() * self.element_bytes) as usize..]);
        while at < bytes {
            let length = rest.len().min(bytes - at);
            visit(at..at + length, &rest[..length]);
            (at, rest) = (at + length, table);
        }
    }
}

fn host_bytes(buffer: &Buffer) -> *mut [u8] {
    assert!(buffer.ordinal().is_none());
    std::ptr::slice_from_raw_parts_mut(buffer.address() as *mut u8, buffer.bytes() as usize)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::device::Device;

    fn the_first_difference_is_found(device: &Device) {
        let (mut stream, mut rng) = (device.stream().unwrap(), fastrand::Rng::with_seed(1));
        for element_bytes in [1, 2, 4, 8].into_iter().cycle().take(40) {
            let table = device.alloc(251 * element_bytes).unwrap();
            stream.write(&table, &Vec::from_iter((0..table.bytes()).map(|_| rng.u8(..)))).unwrap();
            let elements = 1 + rng.u64(..1 << 16) % (1 << rng.u32(..17));
            let whole = device.alloc(3 * elements * element_bytes).unwrap();
            let pairs = [0, 1, 2].map(|part| {
                let buffer = whole.slice(part * elements * element_bytes, elements * element_bytes).unwrap();
                (
                    buffer,
                    Pattern { table: table.clone(), element_bytes, phase: rng.u64(..999), inverted: false },
                )
            });
            // SAFETY: only this stream uses the buffers and the table, which are separate and whole elements.
            unsafe { Pattern::fill(&mut stream, &pairs) }.unwrap();
            let triples = pairs.map(|(buffer, pattern)| (buffer, pattern, 0));
            // SAFETY: as above.
            let first_difference =
                |stream: &mut Stream| unsafe { Pattern::first_difference(stream, &triples) };
            assert_eq!(first_difference(&mut stream), Ok(None));

            let spoiled = BTreeSet::from_iter((0..3).map(|_| rng.u64(..whole.bytes())));
            for &at in &spoiled {
                let byte = whole.slice(at, 1).unwrap();
                let old = stream.read(&byte).unwrap()[0];
                stream.write(&byte, &[!old]).unwrap();
            }
            let first = spoiled.first().map(|at| whole.address() + at / element_bytes * element_bytes);
            assert_eq!(first_difference(&mut stream), Ok(first));
        }
    }

    #[test]
    fn the_first_difference_is_found_on_the_host() {
        the_first_difference_is_found(&Device::cpu());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_first_difference_is_found_on_the_gpu() {
        the_first_difference_is_found(&Device::cuda(0).unwrap());
    }
}
