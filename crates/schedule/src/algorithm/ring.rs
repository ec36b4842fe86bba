//! Ring all-reduce, all-gather, reduce-scatter, broadcast and reduce.

use std::collections::BTreeMap;
use std::sync::Arc;

use collbench_core::Result;
use collbench_core::collective::Collective;

use super::{Builder, ChunkOrigin, MIN_BYPASS_BYTES, MIN_CHUNK_BYTES, handshake, piece, reduce};
use crate::{Loop, Schedule, Source, Step};

/// A channel's ring as one rank sees it.
struct Ring<'a> {
    builder: &'a Builder<'a>,
    /// The rank that is `j` hops behind this one.
    behind: Vec<u32>,
    /// The chunk that each of those finishes.
    chunks: Vec<u32>,
    previous: u32,
    next: u32,
    /// Whether finished chunks may land straight in the next rank's output.
    bypass: bool,
}

impl Builder<'_> {
    pub(super) fn ring(&self) -> Result<Schedule> {
        let shape = &self.shape;
        // A sum that holds the next rank's input proves that its output may be written. A copy proves nothing.
        let needs_handshake = !shape.collective.reduces() && shape.block_bytes >= MIN_BYPASS_BYTES;
        let bypass = needs_handshake || shape.collective == Collective::AllReduce;
        let chunks = if shape.collective == Collective::AllReduce { shape.ranks } else { 1 };
        // Copies of a ring share their steps.
        let mut rings: BTreeMap<usize, (Ring, Arc<[Step]>)> = BTreeMap::new();
        self.by_channel(MIN_CHUNK_BYTES * u64::from(chunks), |channel, part| {
            let (ring, steps) =
                rings.entry(self.channels.first_with_ring(channel as usize)).or_insert_with(|| {
                    let ring = Ring::new(self, channel, bypass);
                    let steps = ring.steps().into();
                    (ring, steps)
                });
            let loops = match shape.collective {
                _ if self.registered.is_some() => self.registered_ring_loops(part, steps),
                Collective::AllReduce => self.sliced_woven_loops(part, chunks, steps)?,
                Collective::Broadcast | Collective::Reduce => {
                    self.loops(&self.pipelined(part, shape.ranks - 1)?, steps)
                }
                _ => self.loops(&shape.stretches(part, 1, 2)?, steps),
            };
            Ok(vec![
                needs_handshake.then(|| ring.opening_handshake(steps)).into_iter().chain(loops).collect(),
            ])
        })
    }
}

impl<'a> Ring<'a> {
    fn new(builder: &'a Builder, channel: u32, bypass: bool) -> Self {
        let mut behind = builder.channels.ring(channel as usize);
        behind.reverse();
        let position = behind.iter().position(|&rank| rank == builder.shape.rank).unwrap_or_default();
        behind.rotate_left(position);
        let mut chunks = behind.clone();
        if builder.registered.is_some() && builder.shape.collective == Collective::AllReduce {
            // NCCL numbers these by their rank's place in the ring, counted from rank 0.
            let (ranks, own) = (behind.len(), behind.iter().position(|&rank| rank == 0).unwrap_or_default());
            chunks = (0..ranks).map(|hops| ((own + ranks - hops) % ranks) as u32).collect();
        }
        Self { builder, previous: behind[1], next: behind[behind.len() - 1], behind, chunks, bypass }
    }

    fn steps(&self) -> Vec<Step> {
        match self.builder.shape.collective {
            Collective::AllReduce => self.all_reduce(),
            Collective::AllGather => self.all_gather(),
            Collective::ReduceScatter => self.reduce_scatter(),
            Collective::Broadcast => vec![self.broadcast()],
            _ => vec![self.reduce()],
        }
    }

    fn all_reduce(&self) -> Vec<Step> {
        let own = self.chunks[0];
        let mut steps = self.pass_partial_sums();
        steps.push(self.spread(own, ChunkOrigin::Local(self.sum(own)), true));
        steps.extend(self.pass_finished_chunks());
        steps
    }

    fn all_gather(&self) -> Vec<Step> {
        let own = self.spread(self.behind[0], ChunkOrigin::Local(vec![self.builder.input(0).plain()]), true);
        [own].into_iter().chain(self.pass_finished_chunks()).collect()
    }

    fn reduce_scatter(&self) -> Vec<Step> {
        let mut steps = self.pass_partial_sums();
        steps.push(Step::of(vec![reduce(self.sum(self.behind[0]), [self.builder.output(0)]).dividing()]));
        steps
    }

    fn broadcast(&self) -> Step {
        let root = self.builder.shape.root;
        let origin = match self.behind[0] == root {
            true => ChunkOrigin::Local(vec![self.builder.input(0).plain()]),
            false => ChunkOrigin::Peer(self.previous),
        };
        self.spread(0, origin, self.next != root)
    }

    fn reduce(&self) -> Step {
        let root = self.builder.shape.root;
        let sources = if self.previous == root { vec![self.builder.input(0).scaled()] } else { self.sum(0) };
        Step::of(vec![match self.behind[0] == root {
            true => reduce(sources, [self.builder.output(0)]).dividing(),
            false => reduce(sources, [piece(self.next)]),
        }])
    }

    /// Starts the previous rank's chunk on its way round, and adds to every other chunk but its own.
    fn pass_partial_sums(&self) -> Vec<Step> {
        let step = |&chunk: &u32| {
            let sources = if chunk == self.chunks[1] {
                vec![self.builder.input(chunk).scaled()]
            } else {
                self.sum(chunk)
            };
            Step::of(vec![reduce(sources, [piece(self.next)]).of_extent(chunk)])
        };
        self.chunks[1..].iter().map(step).collect()
    }

    /// Takes every other rank's chunk, and hands on all but the one that started at the next rank.
    fn pass_finished_chunks(&self) -> impl Iterator<Item = Step> {
        let others = self.behind.iter().zip(&self.chunks).skip(1);
        others.map(|(&rank, &chunk)| self.spread(chunk, ChunkOrigin::Peer(self.previous), rank != self.next))
    }

    fn sum(&self, chunk: u32) -> Vec<Source> {
        vec![self.builder.input(chunk).scaled(), piece(self.previous).plain()]
    }

    fn spread(&self, chunk: u32, origin: ChunkOrigin, forwards: bool) -> Step {
        let to = if forwards { &[self.next][..] } else { &[] };
        self.builder.spread(chunk, origin, to, |peer| self.bypass && self.builder.addresses(peer))
    }

    /// Tells the rank that will write this one's output that it may, and waits to hear the same.
    fn opening_handshake(&self, steps: &[Step]) -> Loop {
        let addressed =
            |peers: &[u32]| peers.iter().copied().filter(|&peer| self.builder.addresses(peer)).collect();
        handshake(addressed(&steps[steps.len() - 1].receives), addressed(&steps[0].sends))
    }
}
