//! NCCL's view of a machine: its links and paths, the rings and trees that join its ranks, and their cost.
//!
//! The stages are `xml`, `detect`, `load`, `paths`, `search`, `count`, `channels` and `model`. `cluster` runs them
//! for copies of one host, and `survey` for the ranks of a running job.

mod channels;
mod cluster;
mod collnet;
mod count;
mod detect;
pub mod dump;
mod graph;
mod hardware;
mod left_out;
mod links;
mod load;
mod machine;
mod model;
mod nets;
mod nics;
mod node;
mod paths;
mod search;
mod show;
mod siblings;
mod survey;
mod svg;
#[cfg(test)]
mod tests;
mod warnings;
mod wiring;
mod xml;

pub use channels::Channels;
pub use cluster::{Cluster, Job};
pub use count::{Count, Limits};
#[cfg(test)]
pub use detect::tests::MadeUp;
pub use detect::{Adapter, Detector, Host, Network, topology_file};
pub use graph::{Graph, GraphFile};
pub use left_out::warn_of_absent;
pub use links::{Links, Tenants};
pub use load::load;
pub use machine::{Dialect, Machine};
pub use model::Model;
pub use nics::nics_by_gpu;
pub use show::View;
pub use survey::Surveyor;
pub use svg::draw;
pub use warnings::Warnings;
pub use wiring::{TreeNode, Wiring};
pub use xml::Document;
