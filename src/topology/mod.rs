//! NCCL's view of a machine: its links and paths, the rings and trees that join its ranks, and their cost.
//!
//! The stages are `xml`, `load`, `paths`, `search`, `count`, `channels` and `model`; `cluster` runs them in turn.
//! The engine uses only `links` and `wiring`.

mod channels;
mod cluster;
mod collnet;
mod count;
mod graph;
mod hardware;
mod links;
mod load;
mod machine;
mod model;
mod paths;
mod search;
mod show;
mod siblings;
mod svg;
#[cfg(test)]
mod tests;
mod wiring;
mod xml;

pub use cluster::{Cluster, Job};
pub use graph::{Graph, GraphFile};
pub use links::Links;
pub use load::load;
pub use machine::Machine;
pub use model::Model;
pub use show::View;
pub use svg::draw;
pub use wiring::{TreeNode, Wiring};
pub use xml::{Document, Warnings};
