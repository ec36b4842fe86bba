//! Which calls the job makes, and where their time goes.

use collbench_core::collective::{Collective, DataType};
use serde::Serialize;

/// Like calls, over all groups of one size.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Traffic {
    pub collective: Collective,
    pub ranks: u32,
    pub dtype: DataType,
    pub bytes: u64,
    /// Those of one rank, over the whole record.
    pub calls: u64,
}

/// Groups that play the same part on different ranks, such as all tensor-parallel pairs.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct GroupShape {
    pub description: Option<String>,
    pub parallelism: Option<Parallelism>,
    /// The size of each group.
    pub ranks: u32,
    /// The distance between neighbouring members' ranks, if it is known and even.
    pub stride: Option<u32>,
    /// The hosts that each group spans.
    pub nodes: Option<u32>,
    /// How many such groups the records show.
    pub count: u32,
    pub calls: Vec<GroupCalls>,
}

/// Like calls in the groups of one shape. Counts and totals are one rank's, over the whole record.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct GroupCalls {
    pub collective: Collective,
    pub dtype: Option<DataType>,
    pub bytes: Option<u64>,
    pub calls: u64,
    /// With the waits for peers.
    pub total_us: Option<f64>,
    /// The part of `total_us` that no computation hides.
    pub exposed_us: Option<f64>,
    /// One call's time on the rank that came last, which is nearest to the transfer alone.
    pub transfer_us: Option<f64>,
    pub busbw_gb_s: Option<f64>,
    pub expected_gb_s: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Parallelism {
    Tensor,
    Data,
    Pipeline,
    Expert,
}
