//! PAT all-gather and reduce-scatter: each block follows its own binomial tree, and the trees share messages.
//!
//! Blocks are named by their distance from this rank. Block `s` crosses dimension `ctz(s)`, where its name
//! changes to or from `s` without its lowest bit. A batch is blocks that cross one dimension together. Every
//! rank sends a whole batch and then receives the same one, so a batch must fit in a FIFO.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use collbench_core::Result;
use collbench_core::collective::Collective;

use super::{Builder, MIN_CHUNK_BYTES, reduce};
use crate::{BufferKind, FIFO_SLOTS, Grid, Loop, Move, Place, Schedule, Step, Stretch};

/// How far the trees of one part are aggregated.
#[derive(Clone, Copy)]
struct Aggregation {
    ranks: u32,
    blocks_per_message: u32,
    blocks_per_batch: u32,
}

/// Hands out chunks of a lane's scratch for partial sums, and takes them back once those are sent.
#[derive(Default)]
struct PartialSums {
    chunk_of: HashMap<u32, u32>,
    free: Vec<u32>,
    chunks: u32,
}

impl Builder<'_> {
    pub(super) fn pat(&self) -> Result<Schedule> {
        let mut scratch_bytes = 0;
        let schedule =
            self.by_channel(MIN_CHUNK_BYTES, |_, part| Ok(vec![self.pat_loops(part, &mut scratch_bytes)?]))?;
        Ok(Schedule { scratch_bytes, ..schedule })
    }

    fn pat_loops(&self, part: Range<u64>, scratch_bytes: &mut u64) -> Result<Vec<Loop>> {
        let (shape, part_bytes) = (&self.shape, part.end - part.start);
        let most = (shape.ranks / 2).next_power_of_two();
        let fitting = (shape.slot_bytes / shape.protocol.wire_bytes(part_bytes)).clamp(1, u64::from(most));
        let blocks_per_message = 1 << fitting.ilog2();
        let blocks_per_batch = most.min(FIFO_SLOTS as u32 * blocks_per_message);
        let aggregation = Aggregation { ranks: shape.ranks, blocks_per_message, blocks_per_batch };

        let mut sums = PartialSums::default();
        let steps: Arc<[Step]> = match shape.collective {
            Collective::AllGather => self.pat_all_gather(aggregation),
            _ => self.pat_reduce_scatter(aggregation, &mut sums),
        }
        .into();
        let length = if blocks_per_message > 1 { part_bytes } else { shape.piece_bytes(1)?.min(part_bytes) };
        let scratch = Grid::even(*scratch_bytes, length.next_multiple_of(128), 0);
        *scratch_bytes = scratch.offset(sums.chunks);
        let mut loops = self.loops(&Stretch::cover(part, length), &steps);
        for each in &mut loops {
            each.layout.scratch = scratch;
        }
        Ok(loops)
    }

    fn pat_all_gather(&self, aggregation: Aggregation) -> Vec<Step> {
        let own = self.shape.rank;
        let mut steps = Vec::new();
        for batch in aggregation.outward_batches() {
            let (behind, ahead) = self.pat_peers(batch[0][0]);
            steps.extend(pat_steps(&batch, behind, |block, piece| match without_lowest_bit(block) {
                0 => reduce([self.input(0).plain()], [piece]),
                held => reduce([self.output(self.owner(held)).plain()], [piece]),
            }));
            steps.extend(pat_steps(&batch, ahead, |block, piece| {
                reduce([piece.plain()], [self.output(self.owner(block))])
            }));
        }
        steps[0].moves[0].destinations.push(self.output(own));
        steps
    }

    fn pat_reduce_scatter(&self, aggregation: Aggregation, sums: &mut PartialSums) -> Vec<Step> {
        let scratch = |index| Place::Chunk { rank: self.shape.rank, buffer: BufferKind::Scratch, index };
        let untouched = |block| self.input(self.owner(block)).scaled();
        let mut steps = Vec::new();
        let mut output_begun = false;
        for batch in aggregation.inward_batches() {
            let (behind, ahead) = self.pat_peers(batch[0][0]);
            steps.extend(pat_steps(&batch, ahead, |block, piece| {
                reduce([sums.take(block).map_or(untouched(block), |chunk| scratch(chunk).plain())], [piece])
            }));
            steps.extend(pat_steps(&batch, behind, |block, piece| {
                let held = without_lowest_bit(block);
                let (place, begun) = match held {
                    0 => (self.output(0), std::mem::replace(&mut output_begun, true)),
                    _ => {
                        let (chunk, begun) = sums.chunk(held);
                        (scratch(chunk), begun)
                    }
                };
                reduce([if begun { place.plain() } else { untouched(held) }, piece.plain()], [place])
            }));
        }
        // The last batch is the single block that crosses the highest dimension, into the output.
        if let Some(last) = steps.last_mut() {
            last.moves[0].divide = true;
        }
        steps
    }

    /// The ranks behind and ahead of this one in the dimension that `block` crosses.
    fn pat_peers(&self, block: u32) -> (u32, u32) {
        let distance = 1 << block.trailing_zeros();
        (self.owner(self.shape.ranks - distance), self.owner(distance))
    }

    fn owner(&self, block: u32) -> u32 {
        (self.shape.rank + block) % self.shape.ranks
    }
}

/// A step for each message of a batch, with a move for each of its blocks.
fn pat_steps(batch: &[Vec<u32>], peer: u32, mut of: impl FnMut(u32, Place) -> Move) -> Vec<Step> {
    let step = |message: &Vec<u32>| {
        Step::of(
            message.iter().zip(0..).map(|(&block, index)| of(block, Place::Piece { peer, index })).collect(),
        )
    };
    batch.iter().map(step).collect()
}

fn without_lowest_bit(block: u32) -> u32 {
    block & (block - 1)
}

/// A batch's messages, and each message's blocks.
type Batch = Vec<Vec<u32>>;

impl Aggregation {
    /// The distance between the blocks of a full batch.
    fn stride(self) -> u32 {
        self.ranks.next_power_of_two() / self.blocks_per_batch
    }

    /// The far dimensions first, with batches that double; then the near ones, depth first.
    fn outward_batches(self) -> Vec<Batch> {
        let mut offsets = Vec::new();
        let mut pending = vec![0u32];
        while let Some(offset) = pending.pop() {
            offsets.extend((offset > 0).then_some(offset));
            pending.extend(
                (0..(offset | self.stride()).trailing_zeros()).map(|dimension| offset + (1 << dimension)),
            );
        }
        let far = self.far_lengths().map(|length| self.far_batch(length, 0..length));
        let near = offsets.into_iter().map(|offset| self.near_batch(offset, 0..self.blocks_per_batch));
        far.chain(near).filter(|batch| !batch.is_empty()).collect()
    }

    /// The near dimensions first, then the far ones. Blocks bound for the same peer next stay together.
    fn inward_batches(self) -> Vec<Batch> {
        let mirrored = |length: u32| {
            (0..length).map(move |position| {
                length - 1 - position.reverse_bits().checked_shr(32 - length.ilog2()).unwrap_or(0)
            })
        };
        let near =
            (1..self.stride()).rev().map(|offset| self.near_batch(offset, mirrored(self.blocks_per_batch)));
        let far = self.far_lengths().rev().map(|length| self.far_batch(length, mirrored(length)));
        near.chain(far).filter(|batch| !batch.is_empty()).collect()
    }

    fn far_lengths(self) -> impl DoubleEndedIterator<Item = u32> {
        (0..self.blocks_per_batch.ilog2()).map(|power| 1 << power)
    }

    fn far_batch(self, length: u32, positions: impl Iterator<Item = u32>) -> Batch {
        let width = self.ranks.next_power_of_two() / length;
        self.messages(positions.map(|position| position * width + width / 2).collect())
    }

    fn near_batch(self, offset: u32, positions: impl Iterator<Item = u32>) -> Batch {
        self.messages(positions.map(|position| position * self.stride() + offset).collect())
    }

    /// Cuts a batch into messages, and drops the blocks that no rank has.
    fn messages(self, blocks: Vec<u32>) -> Batch {
        let real =
            |message: &[u32]| message.iter().copied().filter(|&block| block < self.ranks).collect::<Vec<_>>();
        blocks
            .chunks(self.blocks_per_message as usize)
            .map(real)
            .filter(|message| !message.is_empty())
            .collect()
    }
}

impl PartialSums {
    /// The chunk that holds `block`'s sum, and whether that sum has been begun.
    fn chunk(&mut self, block: u32) -> (u32, bool) {
        if let Some(&chunk) = self.chunk_of.get(&block) {
            return (chunk, true);
        }
        let chunk = self.free.pop().unwrap_or(self.chunks);
        self.chunks = self.chunks.max(chunk + 1);
        self.chunk_of.insert(block, chunk);
        (chunk, false)
    }

    fn take(&mut self, block: u32) -> Option<u32> {
        self.chunk_of.remove(&block).inspect(|&chunk| self.free.push(chunk))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::Shape;
    use collbench_core::collective::{Algorithm, Placement, Protocol};
    use collbench_testing::golden::{self, GoldenRow};
    use collbench_topology::Channels;

    fn schedule(
        collective: Collective,
        rank: u32,
        ranks: u32,
        block_bytes: u64,
        slot_bytes: u64,
    ) -> Schedule {
        let (placement, protocol) = (Placement::Out, Protocol::Simple);
        let shape = Shape {
            collective,
            rank,
            ranks,
            root: 0,
            block_bytes,
            element_bytes: 1,
            placement,
            protocol,
            channels: 1,
            slot_bytes,
        };
        Builder::new(shape, &Channels::even(ranks, 1), false).build(Algorithm::Pat).unwrap()
    }

    #[test]
    fn scratch_does_not_grow_with_the_size_and_barely_with_the_ranks() {
        let slots =
            |ranks, bytes| schedule(Collective::ReduceScatter, 0, ranks, bytes, 4096).scratch_bytes / 4096;
        assert_eq!(slots(64, 1 << 20), slots(64, 1 << 30));
        assert!(slots(1024, 1 << 20) <= 8 * 7);
    }

    /// Upstream's posts as (peer, bytes): a slot's size is that of the distinct places written in it.
    fn posts(case: &GoldenRow, steps: &[GoldenRow]) -> Vec<(u32, u64)> {
        let (rank, ranks) = (case.number("rank"), case.number("ranks"));
        let gathers = case.text("collective") == "all_gather";
        let mut posted: HashMap<i64, i64> = HashMap::new();
        let mut slots: HashMap<(i64, i64), BTreeSet<(i64, i64)>> = HashMap::new();
        let mut posts = Vec::new();
        for step in
            steps.iter().filter(|step| step.text("case") == case.text("case") && step.number("send_dim") >= 0)
        {
            let dimension = step.number("send_dim");
            let slot =
                *posted.entry(dimension).or_default() + if gathers { 0 } else { step.number("step_offset") };
            slots
                .entry((dimension, slot))
                .or_default()
                .insert((step.number("send_offset"), step.number("nelem")));
            if step.number("post_send") == 1 {
                let elements: i64 =
                    slots[&(dimension, posted[&dimension])].iter().map(|(_, length)| length).sum();
                let peer = (rank + if gathers { -1 } else { 1 } * (1 << dimension)).rem_euclid(ranks);
                posts.push((peer as u32, (elements * case.number("elem_size")) as u64));
                *posted.get_mut(&dimension).unwrap() += 1;
            }
        }
        posts
    }

    #[test]
    #[ignore = "needs the corpus in COLLBENCH_CORPUS"]
    fn messages_match_the_posts_in_the_corpus() {
        let (cases, steps) = (golden::rows("pat_cases.csv"), golden::rows("pat_steps.csv"));
        assert!(cases.len() > 50);
        for case in &cases {
            let bytes = |elements: i64| (elements * case.number("elem_size")) as u64;
            let schedule = schedule(
                case.text("collective").parse().unwrap(),
                case.number("rank") as u32,
                case.number("ranks") as u32,
                bytes(case.number("end") - case.number("offset")),
                bytes(case.number("chunk_count")),
            );
            let mut sent = Vec::new();
            for each in &schedule.lanes[0].loops {
                let pass = each.steps.iter().filter_map(|step| {
                    Some((*step.sends.first()?, step.moves.len() as u64 * each.layout.length))
                });
                sent.extend(pass.collect::<Vec<_>>().repeat(each.passes as usize));
            }
            assert_eq!(sent, posts(case, &steps), "{case:?}");
        }
    }
}
