//! Which ranks share a node, the links between them, and the rings and trees that join them.

mod links;
mod wiring;

pub use links::Links;
pub use wiring::{TreeNode, Wiring};
