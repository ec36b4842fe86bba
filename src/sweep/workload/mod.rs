//! The work of a cell on one rank: its buffers, its calls, and what its outputs must hold.

mod expected;
mod fault;
mod patterns;

use std::ops::Range;
use std::sync::Arc;

use collbench_comm::Call;
use collbench_comm::device::{Buffer, Pattern, Stream};
use collbench_core::collective::{Collective, DataType, Placement, ReduceOp};
use collbench_core::{Error, Result};
use collbench_run::largest_total;
use collbench_schedule::msccl::MscclFile;
use serde::{Deserialize, Serialize};

use expected::Purpose;
pub use fault::Fault;
pub use patterns::PatternCache;
use patterns::{PatternKey, PatternTable};

const GUARD_BYTES: u64 = 256;
/// Timed operations rotate through enough sets of buffers to outgrow a cache of this size, over all ranks.
const CACHE_BYTES: u64 = 128 << 20;
const MAX_ROTATING_SETS: u64 = 4;
/// One operation on a set this large lasts long enough to be a sample.
const SINGLE_SET_BYTES: u64 = 1 << 30;
/// Over all ranks.
const TINY_SET_BYTES: u64 = 5 << 20;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CellWorkload {
    pub collective: Collective,
    pub dtype: DataType,
    pub op: Option<ReduceOp>,
    pub root: Option<u32>,
    pub placement: Placement,
    /// The calls in a group, each with buffers of its own.
    pub aggregate: u32,
    pub ranks: u32,
    pub count: u64,
    /// All-to-all-v's counts, a row for each sender.
    pub matrix: Option<Arc<[u64]>>,
    pub rotates: bool,
    /// Whether the user has said how many operations make a sample.
    pub has_fixed_batch: bool,
    pub unalign: u64,
}

/// The buffers of one call, with a guard on either side of each.
pub struct CallBuffers {
    pub input: Option<Buffer>,
    pub output: Option<Buffer>,
    /// The last one begins where the output, or the buffer that holds it, ends.
    pub guards: Vec<Buffer>,
}

/// A rank's inputs and expected outputs.
pub struct Checker {
    rank: u32,
    table: Arc<PatternTable>,
    /// Ranges of the output, in elements, and what they hold when the inputs start at the top of the table.
    outputs: Vec<(Range<u64>, Pattern)>,
}

/// A range of the output, in elements, with the (row of the table, first element) of each term summed into it.
type Segment = (Range<u64>, Vec<(u32, u64)>);

/// What is to be compared after an operation, with the tally that its differences count in.
pub type Expectation = Vec<(Buffer, Pattern, usize)>;

/// The tallies, and what a note calls them.
pub const FINDINGS: [&str; 3] =
    ["output elements are wrong", "input elements were changed", "guard bytes were overwritten"];
const OUTPUT: usize = 0;
const INPUT: usize = 1;
const GUARD: usize = 2;

impl CellWorkload {
    /// The larger buffer.
    pub fn bytes(&self) -> u64 {
        let whole = self.count * self.collective.most_blocks(self.ranks);
        self.matrix.as_ref().map_or(whole, |matrix| largest_total(matrix, self.ranks as usize))
            * self.dtype.bytes()
    }

    /// How many sets of buffers it takes for no operation to find its data cached by an earlier one.
    pub fn rotation(&self) -> u64 {
        CACHE_BYTES.div_ceil(self.set_bytes().saturating_mul(self.ranks.into())).min(MAX_ROTATING_SETS)
    }

    /// Whether a sample is one operation, which saves the memory of a second set.
    pub fn runs_singly(&self) -> bool {
        !self.has_fixed_batch && self.set_bytes() >= SINGLE_SET_BYTES
    }

    /// The last operation of a batch has set 0 to itself, so that its output can be checked. Without rotation, the
    /// others share it if they leave its input alone.
    pub fn sets(&self) -> u64 {
        if self.runs_singly() {
            return 1;
        }
        if !self.rotates {
            return if self.placement == Placement::In { 2 } else { 1 };
        }
        // Sets that would all stay in the cache are not worth preparing.
        let is_tiny = self.set_bytes().saturating_mul(self.ranks.into()) <= TINY_SET_BYTES;
        if is_tiny { 2 } else { self.rotation().max(2) }
    }

    pub fn arena_bytes(&self) -> u64 {
        self.set_bytes().saturating_mul(self.sets())
    }

    pub fn set_bytes(&self) -> u64 {
        u64::from(self.aggregate) * self.call_bytes()
    }

    fn call_bytes(&self) -> u64 {
        self.regions(None).into_iter().map(|bytes| self.room(bytes)).sum()
    }

    fn room(&self, bytes: u64) -> u64 {
        (2 * GUARD_BYTES + self.unalign * self.dtype.bytes() + bytes).next_multiple_of(GUARD_BYTES)
    }

    /// The lengths of a call's input and output on a rank, or the most on any.
    fn lengths(&self, rank: Option<u32>) -> [u64; 2] {
        let (input_blocks, output_blocks) = self.collective.blocks(self.ranks);
        match (&self.matrix, rank) {
            (None, _) => [input_blocks, output_blocks].map(|blocks| blocks * self.count * self.dtype.bytes()),
            (Some(_), None) => [self.bytes(); 2],
            (Some(_), Some(rank)) => {
                self.counts(rank).map(|counts| counts.iter().sum::<u64>() * self.dtype.bytes())
            }
        }
    }

    /// The lengths of a call's separate pieces of memory.
    fn regions(&self, rank: Option<u32>) -> Vec<u64> {
        let [input, output] = self.lengths(rank);
        if self.placement == Placement::In { vec![input.max(output)] } else { vec![input, output] }
    }

    /// What a rank sends to each rank in an all-to-all-v, and receives from each.
    fn counts(&self, rank: u32) -> [Vec<u64>; 2] {
        let count = |from: u32, to: u32| {
            self.matrix.as_ref().map_or(0, |matrix| matrix[(from * self.ranks + to) as usize])
        };
        [
            (0..self.ranks).map(|peer| count(rank, peer)).collect(),
            (0..self.ranks).map(|peer| count(peer, rank)).collect(),
        ]
    }

    /// The buffers of each call of one set.
    pub fn call_buffers(&self, arena: &Buffer, rank: u32, set: u64) -> Result<Vec<CallBuffers>> {
        let buffers = |call: u32| {
            let mut offset = set * self.set_bytes() + u64::from(call) * self.call_bytes();
            let (mut regions, mut guards) = (Vec::new(), Vec::new());
            for bytes in self.regions(Some(rank)) {
                let start = offset + GUARD_BYTES + self.unalign * self.dtype.bytes();
                regions.push(arena.slice(start, bytes)?);
                guards.extend([
                    arena.slice(start - GUARD_BYTES, GUARD_BYTES)?,
                    arena.slice(start + bytes, GUARD_BYTES)?,
                ]);
                offset += self.room(bytes);
            }
            let blocks =
                if self.placement == Placement::In { self.collective.in_place_blocks(rank) } else { (0, 0) };
            let (block_bytes, [input_bytes, output_bytes]) =
                (self.count * self.dtype.bytes(), self.lengths(Some(rank)));
            let (has_input, has_output) = self.collective.buffers_used(self.root == Some(rank));
            let input = Some(regions[0].slice(blocks.0 * block_bytes, input_bytes)?).filter(|_| has_input);
            let output = Some(regions[regions.len() - 1].slice(blocks.1 * block_bytes, output_bytes)?)
                .filter(|_| has_output);
            Ok(CallBuffers { input, output, guards })
        };
        (0..self.aggregate).map(buffers).collect()
    }

    /// Where a difference of a tally is, as a note says it.
    pub fn place(&self, set: &[CallBuffers], tally: usize, address: u64) -> Option<String> {
        let offset_in =
            |buffer: &Buffer| address.checked_sub(buffer.address()).filter(|&at| at < buffer.bytes());
        let element = |buffer: &Option<Buffer>| {
            Some(format!("element offset {}", offset_in(buffer.as_ref()?)? / self.dtype.bytes()))
        };
        let guard = |buffers: &CallBuffers| {
            let (at, offset) =
                buffers.guards.iter().enumerate().find_map(|(at, it)| Some((at, offset_in(it)?)))?;
            let buffer = if self.placement == Placement::In { "buffer" } else { ["input", "output"][at / 2] };
            Some(match at % 2 {
                0 => format!("byte offset -{} from the {buffer}'s start", GUARD_BYTES - offset),
                _ => format!("byte offset {offset} from the {buffer}'s end"),
            })
        };
        let in_call = |buffers: &CallBuffers| match tally {
            OUTPUT => element(&buffers.output),
            INPUT => element(&buffers.input),
            _ => guard(buffers),
        };
        let (call, place) =
            set.iter().enumerate().find_map(|(call, buffers)| Some((call, in_call(buffers)?)))?;
        Some(if set.len() > 1 { format!("{place} in call {call}") } else { place })
    }

    pub fn calls(&self, set: &[CallBuffers], rank: u32) -> Vec<Call> {
        let calls = set.iter().flat_map(|buffers| self.calls_on(buffers, rank));
        match self.op {
            Some(ReduceOp::PreMulSum) => {
                calls.map(|call| call.with_scalar(expected::scalar(rank) as f64)).collect()
            }
            _ => calls.collect(),
        }
    }

    /// One call, or a send and a receive.
    fn calls_on(&self, buffers: &CallBuffers, rank: u32) -> Vec<Call> {
        use Collective::*;
        let Self { dtype, count, ranks, .. } = *self;
        let (op, root) = (self.op.unwrap_or(ReduceOp::Sum), self.root.unwrap_or(0));
        vec![match (self.collective, buffers.input.as_ref(), buffers.output.as_ref()) {
            (Broadcast, input, Some(output)) => Call::broadcast(input, output, count, dtype, root),
            (Scatter, input, Some(output)) => Call::scatter(input, output, count, dtype, root),
            (Reduce, Some(input), output) => Call::reduce(input, output, count, dtype, op, root),
            (Gather, Some(input), output) => Call::gather(input, output, count, dtype, root),
            (AllReduce, Some(input), Some(output)) => Call::all_reduce(input, output, count, dtype, op),
            (AllGather, Some(input), Some(output)) => Call::all_gather(input, output, count, dtype),
            (ReduceScatter, Some(input), Some(output)) => {
                Call::reduce_scatter(input, output, count, dtype, op)
            }
            (AllToAll, Some(input), Some(output)) => Call::all_to_all(input, output, count, dtype),
            (Custom, Some(input), Some(output)) => Call::custom(input, output, count, dtype),
            (AllToAllV, Some(input), Some(output)) => {
                let [sends, receives] = self.counts(rank);
                Call::all_to_all_v(input, output, &sends, &receives, dtype)
            }
            (SendRecv, Some(input), Some(output)) => {
                let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
                return vec![
                    Call::send(input, count, dtype, next),
                    Call::receive(output, count, dtype, previous),
                ];
            }
            _ => return Vec::new(),
        }]
    }

    /// `file` is what runs, which alone can say what a custom collective leaves in the output.
    pub fn checker(
        &self,
        rank: u32,
        file: Option<&MscclFile>,
        patterns: &PatternCache,
        stream: &Stream,
    ) -> Result<Checker> {
        let mut purpose = self.op.map_or(Purpose::Copy, Purpose::Reduce);
        if self.collective == Collective::Custom {
            let terms = (0..self.ranks)
                .flat_map(|rank| self.segments(rank, file))
                .map(|(_, terms)| terms.len() as u64)
                .max()
                .unwrap_or(1);
            if !expected::can_sum(self.dtype, terms) {
                return Err(Error::Unsupported(format!(
                    "a sum of {terms} terms cannot be checked exactly in {}",
                    self.dtype
                )));
            }
            purpose = if terms > 1 { Purpose::AnySum(terms) } else { Purpose::Copy };
        }
        let period = patterns::period(self.bytes() / self.dtype.bytes(), self.count, self.ranks);
        let table = patterns
            .get(PatternKey { dtype: self.dtype, purpose, ranks: self.ranks, period }, stream.device())?;
        let output = |(range, terms): Segment| match terms[..] {
            [(row, first)] => Ok((range, table.pattern(row, first)?)),
            _ => Ok((range, table.sum(&terms, stream.device())?)),
        };
        let outputs = self.segments(rank, file).into_iter().map(output).collect::<Result<_>>()?;
        Ok(Checker { rank, table, outputs })
    }

    fn segments(&self, rank: u32, file: Option<&MscclFile>) -> Vec<Segment> {
        let (count, own, root, reduction) =
            (self.count, u64::from(rank) * self.count, self.root.unwrap_or(0), self.ranks);
        let whole = |row, first| vec![(0..count, vec![(row, first)])];
        let blocks = |first| {
            (0..self.ranks)
                .map(|peer| (u64::from(peer) * count..u64::from(peer + 1) * count, vec![(peer, first)]))
                .collect()
        };
        match self.collective {
            Collective::AllReduce | Collective::Reduce => whole(reduction, 0),
            Collective::ReduceScatter => whole(reduction, own),
            Collective::Broadcast => whole(root, 0),
            Collective::Scatter => whole(root, own),
            Collective::SendRecv => whole((rank + self.ranks - 1) % self.ranks, 0),
            Collective::AllGather | Collective::Gather => blocks(0),
            Collective::AllToAll => blocks(own),
            Collective::AllToAllV => {
                let mut end = 0;
                let from = |peer| {
                    let [sends, _] = self.counts(peer);
                    end += sends[rank as usize];
                    (end - sends[rank as usize]..end, vec![(peer, sends[..rank as usize].iter().sum())])
                };
                (0..self.ranks).map(from).collect()
            }
            Collective::Custom => {
                let size = self.dtype.bytes();
                let ranges = file
                    .into_iter()
                    .flat_map(|file| file.symbolic_output(rank, self.placement, count * size, size));
                let in_elements = |terms: Vec<(u32, u64)>| {
                    terms.into_iter().map(|(rank, offset)| (rank, offset / size)).collect()
                };
                ranges
                    .map(|(range, terms)| (range.start / size..range.end / size, in_elements(terms)))
                    .collect()
            }
        }
    }
}

impl Checker {
    /// Gives the buffers inputs that `salt` has not given before, poisons their outputs and sets their guards.
    pub fn initialize(&self, set: &[CallBuffers], salt: u64, stream: &mut Stream) -> Result<Expectation> {
        // In place, an input is written over the poison.
        let (mut expectation, mut fills, mut overlays) = (Expectation::new(), Vec::new(), Vec::new());
        for (buffers, call) in set.iter().zip(0..) {
            let shift = 97 * (salt * set.len() as u64 + call);
            for (range, pattern) in &self.outputs {
                let Some(output) = &buffers.output else { break };
                let wanted = Pattern { phase: pattern.phase + shift, ..pattern.clone() };
                let part = output.slice(
                    range.start * wanted.element_bytes,
                    (range.end - range.start) * wanted.element_bytes,
                )?;
                fills.push((part.clone(), Pattern { inverted: true, ..wanted.clone() }));
                expectation.push((part, wanted, OUTPUT));
            }
            if let Some(input) = &buffers.input {
                let pattern = self.table.pattern(self.rank, shift)?;
                // In place there is one region, and so two guards, and the input may be used as scratch.
                if buffers.guards.len() > 2 {
                    fills.push((input.clone(), pattern.clone()));
                    expectation.push((input.clone(), pattern, INPUT));
                } else {
                    overlays.push((input.clone(), pattern));
                }
            }
            for guard in &buffers.guards {
                fills.push((guard.clone(), self.table.guard()?));
                expectation.push((guard.clone(), self.table.guard()?, GUARD));
            }
        }
        // SAFETY: the buffers are separate, whole elements of the rank's arena, which only its stream uses. The tables
        // are on its device, and are never written.
        unsafe {
            Pattern::fill(stream, &fills)?;
            Pattern::fill(stream, &overlays)?;
        }
        Ok(expectation)
    }
}
