//! CollNet direct inside a node: the heads, which talk to the switch, and the ranks that feed them.

use crate::error::{Error, Result};

const MAX_PEERS: usize = 7;

/// A rank's place, which is the same on every channel.
#[derive(Debug, PartialEq, Eq, serde::Serialize)]
pub struct CollNetPlace {
    pub heads: usize,
    /// Which head it is, if it is one.
    pub head: Option<usize>,
    /// The other heads, and for a head the node's other ranks.
    pub up: Vec<u32>,
    pub down: Vec<u32>,
    /// The head that it serves first, so that ranks do not all start at one.
    pub shift: usize,
    pub depth: u32,
}

impl CollNetPlace {
    /// The place of the rank at position `local` of a node's `ranks`. Each of `orders`, of which there must be
    /// one at least, starts with a head.
    pub fn new(ranks: &[u32], orders: &[Vec<usize>], local: usize) -> Result<Self> {
        if ranks.len() > MAX_PEERS + 1 {
            return Err(Error::Unsupported(format!(
                "CollNet direct serves at most {} ranks a node, and there are {}",
                MAX_PEERS + 1,
                ranks.len()
            )));
        }
        let mut headed: Vec<&[usize]> = Vec::new();
        for order in orders {
            if headed.iter().all(|earlier| earlier[0] != order[0]) {
                headed.push(order);
            }
        }
        let head = headed.iter().position(|order| order[0] == local);
        Ok(Self {
            heads: headed.len(),
            head,
            up: headed.iter().filter(|order| order[0] != local).map(|order| ranks[order[0]]).collect(),
            down: head.iter().flat_map(|&head| &headed[head][1..]).map(|&other| ranks[other]).collect(),
            shift: local % headed.len(),
            depth: if ranks.len() == 1 { 1 } else { 2 },
        })
    }
}
