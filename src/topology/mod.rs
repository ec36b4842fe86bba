//! Which ranks share a node, and the rings and trees that join them.

mod wiring;

pub use wiring::{TreeNode, Wiring};
