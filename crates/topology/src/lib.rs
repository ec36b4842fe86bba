//! NCCL's view of a machine: its links and paths, the rings and trees that join its ranks, and their cost.
//! Nothing here moves data.
//!
//! [`load()`] turns a topology file into a [`Machine`], and a [`Detector`] finds the one that a process runs on.
//! [`Cluster::new`] searches rings and trees for copies of one machine, and a [`Surveyor`] does so for the ranks of a
//! running job. [`Channels`] then gives each rank its neighbours, and [`Model`] predicts a collective's time.
//!
//! The modules that do this are, in order: `xml`, `detect`, `load`, `paths`, `search`, `count`, `channels`, `model`
//! and `correction`.

mod channels;
mod cluster;
mod collnet;
mod correction;
mod count;
mod detect;
pub mod dump;
mod graph;
mod hardware;
mod left_out;
mod load;
mod machine;
mod model;
mod nics;
mod node;
mod nvls;
mod paths;
#[cfg(any(test, feature = "samples"))]
mod samples;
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
pub use cluster::{Cluster, ClusterSpec};
pub use count::{Count, Limits};
#[cfg(any(test, feature = "samples"))]
pub use detect::made_up::MadeUp;
pub use detect::{Adapter, CudaIdentity, Detector, Host, NetworkKind, topology_file};
pub use graph::{GraphFile, TopoGraph};
pub use left_out::warn_of_absent;
pub use load::load;
pub use machine::{Dialect, Machine};
pub use model::Model;
pub use nics::nics_by_gpu;
pub use show::View;
pub use survey::{NodeFindings, Surveyor};
pub use svg::draw;
pub use warnings::Warnings;
pub use wiring::{TreeNode, Wiring};
pub use xml::Document;
