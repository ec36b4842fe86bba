//! The schedules of all ranks for one call of a built-in algorithm, as the verifier takes them.

use collbench_core::Result;
use collbench_core::collective::{Algorithm, Collective};
use collbench_topology::Channels;

use crate::algorithm::{Builder, Transfer, Transfers};
use crate::{Schedule, Shape};

/// In rank order, and then the switch if there is one. An all-to-all-v has blocks of one size.
pub fn built_in(
    algorithm: Algorithm,
    shape: &Shape,
    channels: &Channels,
    zero_copy: bool,
) -> Result<Vec<Schedule>> {
    let build = |rank| {
        let builder = Builder::new(Shape { rank, ..*shape }, channels, zero_copy);
        match shape.collective.is_point_to_point() {
            true => builder.transfers(&transfers(&builder.shape)),
            false => builder.build(algorithm),
        }
    };
    (0..shape.ranks + u32::from(algorithm.uses_switch())).map(build).collect()
}

fn transfers(shape: &Shape) -> Transfers {
    let Shape { rank, ranks, root, block_bytes: bytes, .. } = *shape;
    let between = |from: u32, to: u32, peer: u32| {
        let (input, output) = match shape.collective {
            Collective::Gather => (to == root).then_some((0, from))?,
            Collective::Scatter => (from == root).then_some((to, 0))?,
            Collective::SendRecv => (to == (from + 1) % ranks).then_some((0, 0))?,
            _ => (to, from),
        };
        let [input_offset, output_offset] = [input, output].map(|block| u64::from(block) * bytes);
        Some(Transfer { peer, call: 0, input_offset, output_offset, bytes })
    };
    Transfers {
        sends: (0..ranks).filter_map(|peer| between(rank, peer, peer)).collect(),
        receives: (0..ranks)
            .filter(|&peer| peer != rank)
            .filter_map(|peer| between(peer, rank, peer))
            .collect(),
    }
}
