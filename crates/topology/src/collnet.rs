//! CollNet direct inside a node: the heads, which talk to the switch, and the ranks that feed them.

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
    /// one at least, starts with another head.
    pub fn new(ranks: &[u32], orders: &[Vec<usize>], local: usize) -> Self {
        let head = orders.iter().position(|order| order[0] == local);
        Self {
            heads: orders.len(),
            head,
            up: orders.iter().filter(|order| order[0] != local).map(|order| ranks[order[0]]).collect(),
            down: head.iter().flat_map(|&head| &orders[head][1..]).map(|&other| ranks[other]).collect(),
            shift: local % orders.len(),
            depth: if ranks.len() == 1 { 1 } else { 2 },
        }
    }

    /// The number and the rank of each of the other heads, in the order in which this rank serves them.
    pub fn other_heads(&self) -> impl Iterator<Item = (u32, u32)> + Clone {
        let numbers = (0..self.heads).map(|turn| (self.shift + turn) % self.heads);
        let rank_of =
            |number: usize| self.up[number - usize::from(self.head.is_some_and(|own| own < number))];
        numbers
            .filter(|&number| Some(number) != self.head)
            .map(move |number| (number as u32, rank_of(number)))
    }
}
