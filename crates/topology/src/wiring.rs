//! The ranks of each node, and the double binary trees that join nodes.

/// The nodes of a communicator.
#[derive(Clone, Debug)]
pub struct Wiring {
    nodes: Vec<Vec<u32>>,
    node_of: Vec<u32>,
}

/// A rank's or a node's place in a tree.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TreeNode {
    pub up: Option<u32>,
    pub down: Vec<u32>,
}

impl Wiring {
    /// Splits `ranks` into `nodes` runs of consecutive ranks, as evenly as they go.
    pub fn even(ranks: u32, nodes: u32) -> Self {
        let edge = |node: u32| (u64::from(node) * u64::from(ranks)).div_ceil(u64::from(nodes)) as u32;
        Self::of_nodes((0..nodes).map(|node| (edge(node)..edge(node + 1)).collect()).collect())
    }

    /// Each node's ranks must ascend, and together they must be all ranks from 0 up.
    pub fn of_nodes(nodes: Vec<Vec<u32>>) -> Self {
        let mut node_of = vec![0; nodes.iter().map(Vec::len).sum()];
        for (ranks, node) in nodes.iter().zip(0..) {
            ranks.iter().for_each(|&rank| node_of[rank as usize] = node);
        }
        Self { nodes, node_of }
    }

    /// The ranks of each node.
    pub fn nodes(&self) -> &[Vec<u32>] {
        &self.nodes
    }

    pub fn node_of(&self, rank: u32) -> u32 {
        self.node_of[rank as usize]
    }

    /// The ranks of `rank`'s node, and its position among them.
    pub fn neighbours(&self, rank: u32) -> (&[u32], usize) {
        let local = &self.nodes[self.node_of(rank) as usize];
        (local, local.partition_point(|&other| other < rank))
    }

    pub fn ranks(&self) -> u32 {
        self.node_of.len() as u32
    }
}

/// A node's parent and its two children. The leaves of the first tree are inner nodes of the second.
pub fn double_binary_tree(nodes: u32, node: u32, second: bool) -> (Option<u32>, [Option<u32>; 2]) {
    let relabel = |node: u32, shift: u32| match (second, nodes % 2) {
        (false, _) => node,
        (true, 0) => nodes - 1 - node,
        (true, _) => (node + shift) % nodes,
    };
    let (parent, children) = binary_tree(nodes, relabel(node, nodes - 1));
    let back = |node: Option<u32>| node.map(|node| relabel(node, 1));
    (back(parent), children.map(back))
}

/// The in-order binary tree below node 0, in which a node's height is its count of trailing zero bits.
fn binary_tree(nodes: u32, node: u32) -> (Option<u32>, [Option<u32>; 2]) {
    if node == 0 {
        return (None, [None, (nodes > 1).then(|| nodes.next_power_of_two() / 2)]);
    }
    let height = node.trailing_zeros();
    let below = node - (1 << height);
    let parent = Some(below | 2 << height).filter(|&above| above < nodes).unwrap_or(below);
    let left = height.checked_sub(1).map(|lower| node - (1 << lower));
    let right = (0..height).rev().map(|lower| node + (1 << lower)).find(|&child| child < nodes);
    (Some(parent), [left, right])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tree_spans_all_ranks_and_its_links_agree() {
        for (ranks, nodes) in (1..=20).flat_map(|ranks| (1..=ranks).map(move |nodes| (ranks, nodes))) {
            let wiring = crate::Channels::even(ranks, nodes);
            for channel in 0..2 {
                let mut reached: Vec<u32> =
                    (0..ranks).filter(|&rank| wiring.tree(channel, rank).up.is_none()).collect();
                assert_eq!(reached.len(), 1, "{ranks} ranks on {nodes} nodes");
                let mut next = 0;
                while let Some(&rank) = reached.get(next) {
                    for child in wiring.tree(channel, rank).down {
                        assert_eq!(wiring.tree(channel, child).up, Some(rank));
                        reached.push(child);
                    }
                    next += 1;
                }
                assert_eq!(reached.len(), ranks as usize);
            }
        }
    }

    #[test]
    #[ignore = "needs the corpus in COLLBENCH_CORPUS"]
    fn double_binary_trees_match_the_corpus() {
        let rows = collbench_testing::golden::rows("double_binary_trees.csv");
        assert!(rows.len() > 500);
        for row in rows {
            for (tree, second) in [("t0", false), ("t1", true)] {
                let peer = |column| u32::try_from(row.number(&format!("{tree}_{column}"))).ok();
                let found = double_binary_tree(row.number("nodes") as u32, row.number("node") as u32, second);
                assert_eq!(found, (peer("up"), [peer("down0"), peer("down1")]), "{row:?}");
            }
        }
    }
}
