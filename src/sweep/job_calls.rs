//! Puts a job's calls on the sweep's ranks: each gets a split whose groups have the shape of the job's.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;

use collbench_analysis::tune::Call;
use collbench_analysis::tune::search::thinned;
use collbench_core::collective::names::counted;
use collbench_core::collective::{Collective, DataType, distinct, size};
use collbench_core::{Error, Result};
use collbench_run::{Engine, Nodes, Split};

use super::layout::Layout;
use super::request::Request;

/// Of one collective and type on one split. Experts' all-to-alls have another size in every call.
const MOST_SIZES: usize = 16;
/// More ranks than this are not put on one device unasked.
const MOST_SHARING: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobCall {
    pub split: Split,
    pub collective: Collective,
    pub bytes: u64,
    pub dtype: DataType,
}

/// What runs at once with a call: this many of another, one after the other.
#[derive(Clone, Copy, Debug)]
pub struct Concurrent {
    pub call: JobCall,
    pub count: u32,
}

impl fmt::Display for Concurrent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (JobCall { split, collective, bytes, .. }, count) = (self.call, self.count);
        write!(formatter, "{count} x {collective} of {} under --split {split}", size::format(bytes))
    }
}

impl Request {
    /// Makes the workload's calls the only ones of the grid. It gives notices about those that are left out.
    pub fn take_job_calls(&mut self, layout: &Layout) -> Result<Vec<String>> {
        let Some(workload) = self.workload.clone() else { return Ok(Vec::new()) };
        let (mut splits, mut misfits) = (BTreeMap::new(), Vec::new());
        let (mut sizes, mut placed) =
            (BTreeMap::<_, BTreeSet<u64>>::new(), BTreeMap::<_, Vec<JobCall>>::new());
        for &call in workload.calls.keys() {
            let group = (call.ranks, call.nodes, call.stride);
            let Some(split) = *splits.entry(group).or_insert_with(|| self.split_for(call, layout)) else {
                misfits.push(call);
                continue;
            };
            let own = [call.dtype.unwrap_or(DataType::F32)];
            for &dtype in if self.grid.dtype.is_empty() { &own[..] } else { &self.grid.dtype } {
                let unit = call.collective.most_blocks(call.ranks) * dtype.bytes();
                let (collective, bytes) = (call.collective, (call.bytes / unit).max(1) * unit);
                sizes.entry((split, collective, dtype)).or_default().insert(bytes);
                placed.entry(call).or_default().push(JobCall { split, collective, bytes, dtype });
            }
        }
        let machine = format!("{} on {}", counted(layout.ranks.len(), "rank"), counted(layout.nodes, "node"));
        let misfit = misfits.iter().max_by_key(|call| call.ranks).map(|largest| {
            let nodes =
                largest.nodes.map_or(String::new(), |nodes| format!(" on {}", counted(nodes, "node")));
            format!(
                "{machine} do not divide into the groups of {}. The largest has {} ranks{nodes}",
                workload.describe(&misfits),
                largest.ranks
            )
        });
        if let Some(cause) = misfit.as_ref().filter(|_| sizes.is_empty()) {
            return Err(Error::invalid("--workload", cause));
        }
        let is_thinned = sizes.values().any(|sizes| sizes.len() > MOST_SIZES);
        let calls = sizes.into_iter().flat_map(|((split, collective, dtype), sizes)| {
            let sizes = thinned(&Vec::from_iter(sizes), MOST_SIZES).into_iter();
            sizes.map(move |bytes| JobCall { split, collective, bytes, dtype })
        });
        self.job_calls = Arc::new(calls.collect());
        let concurrent = workload.concurrent.iter().filter_map(|(call, (other, count))| {
            let other = Concurrent { call: placed.get(other)?[0], count: *count };
            Some(placed.get(call)?.iter().map(move |&call| (call, other)))
        });
        self.concurrent_calls = Arc::new(concurrent.flatten().collect());
        let (grid, calls) = (&mut self.grid, || self.job_calls.iter());
        grid.split = distinct(calls().map(|call| call.split));
        grid.collective = distinct(calls().map(|call| call.collective));
        grid.bytes = distinct(calls().map(|call| call.bytes));
        grid.dtype = distinct(calls().map(|call| call.dtype));
        let thinning = is_thinned
            .then(|| format!("of a collective's many sizes, {MOST_SIZES} are measured, from end to end"));
        Ok(misfit
            .map(|cause| format!("some calls are left out: {cause}"))
            .into_iter()
            .chain(thinning)
            .collect())
    }

    /// The workload's ranks, if so many can share a device.
    pub fn ranks_of_small_job(&self) -> Option<u32> {
        let workload = self.workload.as_ref()?;
        let largest_group = workload.calls.keys().map(|call| call.ranks).max();
        workload.ranks.or(largest_group).filter(|ranks| (2..=MOST_SHARING).contains(ranks))
    }

    /// All processes of a sweep, and all parts of a resumed run, must have the same.
    pub fn job_calls_checksum(&self) -> String {
        let spell = |call @ JobCall { split, collective, bytes, dtype }: &JobCall| {
            let beside = self.concurrent_calls.get(call).map_or(String::new(), |other| format!(" {other}"));
            format!("{split} {collective} {bytes} {dtype}{beside}\n")
        };
        format!("{:08x}", crc32fast::hash(String::from_iter(self.job_calls.iter().map(spell)).as_bytes()))
    }

    /// Whether any cell has this collective and size under this split.
    pub fn measures(&self, split: Split, collective: Collective, bytes: u64) -> bool {
        let is_made = |&dtype| self.job_calls.contains(&JobCall { split, collective, bytes, dtype });
        self.job_calls.is_empty() || self.grid.dtype.iter().any(is_made)
    }

    /// Of the splits that were given, or else of all, one whose groups are all like the call's.
    fn split_for(&self, call: Call, layout: &Layout) -> Option<Split> {
        let (all_ranks, nodes) = (layout.ranks.len() as u32, Nodes::of(&layout.ranks));
        let (near, far) = (NonZeroU32::new(call.ranks)?, NonZeroU32::new(all_ranks / call.ranks.max(1))?);
        let candidates = match &self.grid.split[..] {
            [] if call.ranks == all_ranks => vec![Split::None],
            [] if call.stride > Some(1) => vec![Split::Mod(far), Split::Div(near)],
            [] => vec![Split::Div(near), Split::Mod(far)],
            given => given.into(),
        };
        let nodes_under = |split: Split| {
            let subcomms = nodes.divide(split, 1).ok()?.into_iter().flatten();
            match distinct(subcomms.map(|subcomm| subcomm.shape()))[..] {
                [shape] if shape.ranks == call.ranks => Some((split, shape.nodes)),
                _ => None,
            }
        };
        let fitting = Vec::from_iter(candidates.into_iter().filter_map(nodes_under));
        // Where the job's members would be on this machine.
        let ranks_per_node = (all_ranks / layout.nodes).max(1);
        let of_members = call.stride.map(|stride| {
            (u64::from(call.ranks - 1) * u64::from(stride) / u64::from(ranks_per_node) + 1)
                .min(call.ranks.into()) as u32
        });
        let on = |wanted: Option<u32>| fitting.iter().find(|&&(_, nodes)| Some(nodes) == wanted);
        // To NCCL an NVLink domain is one node, so real hosts may be more than its count.
        let knows_domains = self.grid.engine.contains(&Engine::Nccl) && !layout.virtual_nodes;
        let may_be_domain = |&&(_, hosts): &&(Split, u32)| knows_domains && call.nodes < Some(hosts);
        let chosen = match call.nodes {
            None => on(of_members).or(fitting.first()),
            Some(_) => on(call.nodes).or_else(|| on(of_members).or(fitting.first()).filter(may_be_domain)),
        };
        chosen.map(|&(split, _)| split)
    }
}
