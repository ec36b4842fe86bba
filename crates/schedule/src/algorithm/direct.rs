//! All-pairs collectives: every rank talks to every other, so the result is one or two hops away.
//!
//! Ranks that can all address each other work on each other's buffers between two barriers. Otherwise, and
//! under the flagged protocols, the data goes through the FIFOs. Sums run in rank order, so that every rank
//! of a one-shot all-reduce gets the same bits.

use std::sync::Arc;

use collbench_core::Result;
use collbench_core::collective::{Collective, Placement};

use super::{Builder, ChunkOrigin, FREE_PASS_BYTES, handshake, piece, reduce};
use crate::{BufferKind, Move, Place, Schedule, Source, Step, Stretch};

/// A one-shot all-reduce saves a hop, but each rank reads every whole input. This is the most it may read.
const MAX_ONE_SHOT_BYTES: u64 = 128 << 10;
/// Through FIFOs, up to 4 ranks gain from one shot for longer: by this much for each of up to 16 channels.
const ONE_SHOT_CHANNEL_BYTES: u64 = 24 << 10;
/// A channel is dropped unless it gets this much for each peer. It is less than a ring's, since a step serves them all.
const MIN_PIECE_BYTES: u64 = 1 << 10;

/// Whether an all-reduce of `bytes` takes one hop, and not two.
pub fn is_one_shot(bytes: u64, ranks: u32, channels: u32, zero_copy: bool, in_place: bool) -> bool {
    let wide_channels = if zero_copy || ranks > 4 { 0 } else { channels.min(16) };
    let most_bytes = MAX_ONE_SHOT_BYTES.max(u64::from(wide_channels) * ONE_SHOT_CHANNEL_BYTES);
    let small = bytes.saturating_mul(u64::from(ranks - 1)) <= most_bytes;
    if zero_copy { small && !in_place } else { small || ranks == 2 }
}

impl Builder<'_> {
    pub(super) fn direct(&self) -> Result<Schedule> {
        let shape = &self.shape;
        let in_place = shape.placement == Placement::In;
        // In place, an all-to-all would overwrite blocks that their owners have not sent.
        let zero_copy = self.peers().all(|peer| self.addresses(peer))
            && !(in_place && shape.collective == Collective::AllToAll);
        let one_shot = is_one_shot(shape.block_bytes, shape.ranks, shape.channels, zero_copy, in_place);
        let two_shot = shape.collective == Collective::AllReduce && !one_shot;

        let chunks = if two_shot { shape.ranks } else { 1 };
        let steps = if zero_copy {
            Arc::from([Step::of(self.remote_moves(two_shot))])
        } else {
            self.fifo_steps(two_shot)
        };
        let barrier = handshake(self.peers().collect(), self.peers().collect());
        let schedule = self.by_channel(MIN_PIECE_BYTES * u64::from(chunks), |_, part| {
            let loops = match (zero_copy, two_shot) {
                (true, true) => self.woven_loops(part, chunks, FREE_PASS_BYTES, &steps),
                (true, false) => self.loops(&Stretch::cover(part, FREE_PASS_BYTES), &steps),
                (false, true) => self.sliced_woven_loops(part, chunks, &steps)?,
                (false, false) => self.loops(&shape.stretches(part, 1, 1)?, &steps),
            };
            let barrier = zero_copy.then(|| barrier.clone());
            Ok(vec![barrier.iter().cloned().chain(loops).chain(barrier.clone()).collect()])
        })?;
        let shots = if two_shot { "two-shot" } else { "one-shot" };
        let path = if zero_copy { "zero-copy" } else { "through FIFOs" };
        Ok(Schedule { note: Some(format!("{shots} {path}")), ..schedule })
    }

    /// The other ranks, starting after this one so that ranks do not all hit the same peer at once.
    fn peers(&self) -> impl Iterator<Item = u32> + Clone {
        let (rank, ranks) = (self.shape.rank, self.shape.ranks);
        (1..ranks).map(move |distance| (rank + distance) % ranks)
    }

    fn remote_moves(&self, two_shot: bool) -> Vec<Move> {
        let own = self.shape.rank;
        let inputs = |index| {
            (0..self.shape.ranks)
                .map(move |rank| Place::Chunk { rank, buffer: BufferKind::Input, index }.scaled())
        };
        let output = |rank| Place::Chunk { rank, buffer: BufferKind::Output, index: own };
        let everyone = || self.peers().chain([own]);
        match self.shape.collective {
            Collective::AllReduce if two_shot => {
                vec![reduce(inputs(own), everyone().map(output)).of_extent(own).dividing()]
            }
            Collective::AllReduce => vec![reduce(inputs(0), [self.output(0)]).dividing()],
            Collective::ReduceScatter => vec![reduce(inputs(own), [self.output(0)]).dividing()],
            Collective::AllGather => vec![reduce([self.input(0).plain()], everyone().map(output))],
            _ => everyone().map(|rank| reduce([self.input(rank).plain()], [output(rank)])).collect(),
        }
    }

    fn fifo_steps(&self, two_shot: bool) -> Arc<[Step]> {
        let own = self.shape.rank;
        let peers: Vec<u32> = self.peers().collect();
        let each_peer =
            |of: &dyn Fn(u32) -> Move| Step::of(self.peers().map(|peer| of(peer).of_extent(peer)).collect());
        let scatter = each_peer(&|peer| {
            let source = Source { place: self.input(peer), scale: self.shape.collective.reduces() };
            reduce([source], [piece(peer)])
        });
        let gather = each_peer(&|peer| reduce([piece(peer).plain()], [self.output(peer)]));
        let sum = |index| -> Vec<Source> {
            let source = |rank| if rank == own { self.input(index).scaled() } else { piece(rank).plain() };
            (0..self.shape.ranks).map(source).collect()
        };
        let finish = |index| Step::of(vec![reduce(sum(index), [self.output(0)]).dividing()]);
        let share = |sources| self.spread(own, ChunkOrigin::Local(sources), &peers, |_| false);
        match self.shape.collective {
            Collective::AllReduce if two_shot => vec![scatter, share(sum(own)), gather],
            Collective::AllReduce => {
                vec![Step::of(vec![reduce([self.input(0).scaled()], self.peers().map(piece))]), finish(0)]
            }
            Collective::ReduceScatter => vec![scatter, finish(own)],
            Collective::AllGather => vec![share(vec![self.input(0).plain()]), gather],
            _ => {
                let keep = reduce([self.input(own).plain()], [self.output(own)]);
                vec![Step::of(scatter.moves.into_iter().chain([keep]).collect()), gather]
            }
        }
        .into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_ranks_on_many_channels_take_more_in_one_shot() {
        let most_kib = |ranks, channels, zero_copy| {
            (1..).take_while(|kib| is_one_shot(kib << 10, ranks, channels, zero_copy, false)).last()
        };
        assert_eq!(
            [1, 5, 8, 16, 64].map(|channels| most_kib(4, channels, false)),
            [42, 42, 64, 128, 128].map(Some)
        );
        assert_eq!([most_kib(4, 16, true), most_kib(5, 16, false)], [Some(42), Some(32)]);
    }
}
