//! Which of a node's nets each rank uses on each channel.

use collbench_core::event::Direction;
use serde::{Deserialize, Serialize};

use super::graph::{GraphPattern, TopoGraph};
use super::machine::Net;
use super::paths::Paths;

/// A node's nets.
#[derive(Clone, Serialize, Deserialize)]
pub struct Nets {
    /// Each one's `dev` and name.
    names: Vec<(u32, String)>,
    /// For each rank, the `dev`s of the nearest ones, which its channels take in turn.
    nearest: Vec<Vec<u32>>,
}

impl Nets {
    pub fn new(paths: &Paths) -> Self {
        let (machine, name) = (paths.machine, |net: &Net| (net.dev, net.name.clone()));
        let nearest = |gpu| Vec::from_iter(paths.local_nets(gpu).into_iter().map(|at| machine.nets[at].dev));
        Self {
            names: machine.nets.iter().map(name).collect(),
            nearest: machine.ranked_gpus().into_iter().map(nearest).collect(),
        }
    }

    /// The name of the net that the `local`-th rank uses on `channel`. Its GPU is `own`, and the channel has this
    /// ring and this tree of the searched graphs. All algorithms share a connection, so a ring's net comes before a
    /// tree's, and that before the nearest.
    pub fn nic(
        &self,
        local: usize,
        own: u32,
        direction: Direction,
        channel: usize,
        [ring, tree]: [(&TopoGraph, usize); 2],
    ) -> Option<&str> {
        let of_graph = |(graph, searched): (&TopoGraph, usize)| {
            let found = graph.channels.get(searched)?;
            let ([entry, exit], position) = (found.nets?, found.gpus.iter().position(|&gpu| gpu == own)?);
            match (graph.pattern, direction) {
                (GraphPattern::Ring, Direction::Recv) => (position == 0).then_some(entry),
                (GraphPattern::Ring, Direction::Send) => (position + 1 == found.gpus.len()).then_some(exit),
                (GraphPattern::Tree, _) => (position == 0).then_some(entry),
                _ => [entry, exit].get(position).copied(),
            }
        };
        let nearest = &self.nearest[local];
        let in_turn = || Some(nearest[channel.checked_rem(nearest.len())?]);
        let dev = of_graph(ring).or(of_graph(tree)).or_else(in_turn)?;
        self.names.iter().find(|(other, _)| *other == dev).map(|(_, name)| name.as_str())
    }
}
