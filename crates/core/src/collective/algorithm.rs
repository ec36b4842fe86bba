//! The algorithms, and what each can run.

use super::{Collective, Placement, Protocol};
use crate::named_enum;

named_enum! {
    /// A built-in algorithm.
    pub enum Algorithm as "algorithm" {
        /// Each rank talks to its two neighbours.
        Ring = "ring",
        /// A chain inside each node, and a double binary tree between nodes.
        Tree = "tree",
        /// Parallel aggregated trees.
        Pat = "pat",
        /// All pairs inside each node, and a reducing switch between nodes.
        CollNetDirect = "collnet-direct",
        /// A chain inside each node, and a reducing switch between nodes.
        CollNetChain = "collnet-chain",
        /// Each rank talks to every other.
        Direct = "direct",
    }
}

impl Algorithm {
    /// Why the algorithm cannot run this collective, if it cannot.
    pub fn refusal(self, collective: Collective, protocol: Option<Protocol>, nodes: u32) -> Option<String> {
        use Collective::{AllGather, AllReduce, Broadcast, Custom, Reduce, ReduceScatter};
        let serves = match self {
            Self::Ring => matches!(collective, AllReduce | AllGather | ReduceScatter | Broadcast | Reduce),
            Self::Tree | Self::CollNetDirect | Self::CollNetChain => collective == AllReduce,
            Self::Pat => matches!(collective, AllGather | ReduceScatter),
            Self::Direct => !matches!(collective, Broadcast | Reduce | Custom),
        };
        if !serves {
            Some(format!("{self} has no {collective}"))
        } else if self.uses_switch() && nodes < 2 {
            Some(format!("{self} needs at least 2 nodes"))
        } else if self.uses_switch() && protocol.is_some_and(|protocol| protocol != Protocol::Simple) {
            Some(format!("{self} runs only under simple"))
        } else {
            None
        }
    }

    pub fn uses_switch(self) -> bool {
        matches!(self, Self::CollNetDirect | Self::CollNetChain)
    }

    /// The most peers from which a rank receives on one channel.
    pub fn fan_in(self, ranks: u32) -> u32 {
        match self {
            Self::Ring => 1,
            Self::Tree | Self::CollNetChain => 4,
            Self::Pat => ranks.next_power_of_two().ilog2(),
            Self::CollNetDirect | Self::Direct => ranks,
        }
    }

    /// Why the messages of this collective need FIFO slots, if they do.
    pub fn needs_slots(self, collective: Collective, placement: Placement) -> Option<String> {
        use Collective::{AllGather, AllReduce, AllToAll, Broadcast};
        match (self, collective) {
            (Self::Ring, AllReduce) | (Self::Direct, AllToAll) if placement == Placement::In => {
                Some(format!("in place, {collective} would overwrite input that it still needs"))
            }
            (Self::Ring, AllReduce | AllGather | Broadcast) | (Self::Direct, AllGather | AllToAll) => None,
            (Self::Direct, _) if collective.is_point_to_point() => None,
            _ => Some(format!("{self} has no zero-copy {collective}")),
        }
    }
}
