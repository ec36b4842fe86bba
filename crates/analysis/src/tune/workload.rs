//! What a job really sends, and the weight that this gives each size.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use collbench_core::collective::{Collective, DataType, distinct};
use collbench_core::{Error, Result, table};

use super::Step;
use super::calls::{LATENCY_BYTES, Shape};
use super::evidence::Series;
use crate::grouped;
use crate::wording::size_range;

const COLUMNS: [&str; 4] = ["collective", "ranks", "bytes", "calls"];
/// Calls with less of the bytes than this cost a job little, even if a limit slows them 30-fold.
const NEGLIGIBLE_SHARE: f64 = 0.001;
/// A call that computation hides still counts for this much, since it would not stay hidden if it got much slower.
const HIDDEN_WEIGHT: f64 = 0.1;
/// Variables are screened on the groups whose calls hold a job up for this share as long as the worst's do.
const HEAVY_SHARE: f64 = 0.25;
/// A size stands for calls that are larger by this share, as they are before a sweep rounds them to whole elements.
const ROUNDING: f64 = 0.001;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Workload {
    pub name: String,
    pub calls: BTreeMap<Call, Usage>,
    /// For the calls that mostly run at once with another kind: that kind, and how many of it run during one.
    pub concurrent: BTreeMap<Call, (Call, u32)>,
    /// Those of the whole job.
    pub ranks: Option<u32>,
    /// The steps that a trace shows.
    pub steps: Vec<Step>,
    /// Sentences about what could not be read.
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Call {
    pub collective: Collective,
    pub ranks: u32,
    /// As NCCL counts them. `None` is any.
    pub nodes: Option<u32>,
    /// The larger buffer.
    pub bytes: u64,
    pub dtype: Option<DataType>,
    /// The distance between the ranks that neighbouring members have in the job.
    pub stride: Option<u32>,
}

/// What one rank makes of a kind of call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// In a step, if the workload has steps.
    pub count: f64,
    /// One call's transfer, without the wait for peers, and the part of it that no computation hides.
    pub transfer_us: Option<f64>,
    pub exposed_us: Option<f64>,
}

/// How much of a workload the rows cover.
#[derive(Default)]
pub struct Coverage {
    /// Of its bytes.
    pub measured_share: f64,
    /// The calls that were not measured, in words.
    unmeasured: String,
    /// The sizes of the communicators on which a limit could slow those calls.
    at_risk: BTreeSet<u32>,
    pub warnings: Vec<String>,
}

impl Coverage {
    /// The unmeasured calls, if a limit could slow them: on communicators of some size, or on any.
    pub fn at_risk(&self, ranks: Option<u32>) -> Option<&str> {
        ranks
            .map_or(!self.at_risk.is_empty(), |ranks| self.at_risk.contains(&ranks))
            .then_some(&self.unmeasured)
    }
}

impl Workload {
    /// Reads a table. `path` is only for messages.
    pub fn parse(path: &Path, mut text: String) -> Result<Self> {
        text.make_ascii_lowercase();
        let mut calls = read_table(path, &text)?;
        calls.retain(|_, usage| usage.count > 0.0);
        if calls.is_empty() {
            return Err(Error::invalid(path.display(), "it lists no calls"));
        }
        Ok(Self { name: path.display().to_string(), calls, ..Self::default() })
    }

    /// Each kind of call and its weight: how often it is made, less the share that computation hides.
    pub fn calls(&self) -> impl Iterator<Item = (Call, f64)> {
        self.calls.iter().map(|(&call, usage)| (call, usage.weight()))
    }

    fn is_timed(&self) -> bool {
        self.calls.values().all(|usage| usage.transfer_us.is_some())
    }

    /// Each kind of call, and how long it holds the job up. Without times it goes by bytes.
    pub(super) fn costs(&self) -> impl Iterator<Item = (Call, f64)> {
        let is_timed = self.is_timed();
        self.calls.iter().map(move |(&call, usage)| {
            (call, usage.weight() * usage.transfer_us.filter(|_| is_timed).unwrap_or(call.bytes as f64))
        })
    }

    /// Of the measured `sizes`, that of the costliest call on each shape of group. Bytes cannot tell which shapes matter.
    pub(super) fn heaviest_of(&self, sizes: &[u64]) -> Vec<u64> {
        let costs =
            self.costs().map(|(call, cost)| ((call.ranks, call.nodes, call.stride), (cost, call.bytes)));
        let total_and_heaviest = |costs: Vec<(f64, u64)>| {
            let heaviest = costs.iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
            Some((costs.iter().map(|(cost, _)| cost).sum::<f64>(), heaviest.1))
        };
        let shapes = Vec::from_iter(grouped(costs).into_values().filter_map(total_and_heaviest));
        let most = shapes.iter().map(|&(total, _)| total).fold(0.0, f64::max);
        let least = most * if self.is_timed() { HEAVY_SHARE } else { NEGLIGIBLE_SHARE };
        let nearest =
            |&(_, bytes): &(f64, u64)| sizes.iter().copied().min_by_key(|size| size.abs_diff(bytes));
        distinct(shapes.iter().filter(|(total, _)| *total >= least).filter_map(nearest))
    }

    /// Gives every series its calls, and says which were not measured.
    pub(super) fn weigh(&self, series: &mut [Series]) -> Result<Coverage> {
        let mut weights: Vec<Vec<f64>> = series.iter().map(|series| vec![0.0; series.sizes.len()]).collect();
        let mut unmeasured = Vec::new();
        for (call, weight) in self.calls() {
            let shares = |(which, series): (usize, &Series)| {
                let is_of = call.is_of(series.subject.collective, series.subject.shape);
                let shares = is_of.then(|| shares(&series.sizes, call.bytes))??;
                shares.iter().all(|&(at, _)| series.has_time(at)).then_some((which, shares))
            };
            let mut serving = Vec::from_iter(series.iter().enumerate().filter_map(shares));
            // Where a call's nodes are unknown, a shape on which it was itself measured is taken for its own.
            let is_exact = |(which, _): &(usize, _)| series[*which].sizes.binary_search(&call.bytes).is_ok();
            if serving.iter().any(is_exact) {
                serving.retain(is_exact);
            }
            unmeasured.extend(serving.is_empty().then_some(call));
            for &(which, shares) in &serving {
                let parts = shares.map(|(at, share)| (at, share * weight / serving.len() as f64));
                parts.iter().for_each(|&(at, calls)| weights[which][at] += calls);
                if shares[0].0 != shares[1].0 {
                    series[which].calls_between.push((call.bytes, parts));
                }
            }
        }
        let described = self.describe(&unmeasured);
        if weights.iter().flatten().all(|&weight| weight == 0.0) {
            return Err(self.none_measured(series.iter().map(|series| series.subject.shape)));
        }
        series.iter_mut().zip(weights).for_each(|(series, weights)| series.calls = Some(weights));
        // The smallest calls run on one channel under any limit.
        let large = || unmeasured.iter().copied().filter(|call| call.bytes > LATENCY_BYTES);
        let is_at_risk = self.share_of(large()) > NEGLIGIBLE_SHARE;
        let warning = (!unmeasured.is_empty()).then(|| format!("Calls that were not measured: {described}."));
        Ok(Coverage {
            measured_share: 1.0 - self.share_of(unmeasured.iter().copied()),
            at_risk: large().filter(|_| is_at_risk).map(|call| call.ranks).collect(),
            unmeasured: described,
            warnings: warning.into_iter().chain(self.warnings.iter().cloned()).collect(),
        })
    }

    /// Refuses groups of these shapes if it makes no call on any.
    pub fn check_shapes(&self, shapes: &[Shape]) -> Result<()> {
        let is_used = |&shape: &Shape| self.calls.keys().any(|call| call.is_of(call.collective, shape));
        if shapes.iter().any(is_used) { Ok(()) } else { Err(self.none_measured(shapes.iter().copied())) }
    }

    fn none_measured(&self, shapes: impl Iterator<Item = Shape>) -> Error {
        let calls = Vec::from_iter(self.calls.keys().copied());
        let own = calls.iter().find_map(|call| Some(Shape { ranks: call.ranks, nodes: call.nodes? }));
        let own = own.map_or(String::new(), |shape| format!(" It has groups of {shape}."));
        let (calls, shapes) =
            (self.describe(&calls), distinct(shapes.map(|shape| shape.to_string())).join(", "));
        Error::invalid(
            &self.name,
            format!("none of its calls was measured: {calls}.{own} The rows are of {shapes}"),
        )
    }

    /// How often the job makes one collective's calls, as calls at these sizes.
    pub(super) fn calls_at(&self, collective: Collective, shape: Shape, sizes: &[u64]) -> Vec<f64> {
        let mut weights = vec![0.0; sizes.len()];
        for (call, count) in self.calls().filter(|(call, _)| call.is_of(collective, shape)) {
            shares(sizes, call.bytes)
                .into_iter()
                .flatten()
                .for_each(|(at, share)| weights[at] += share * count);
        }
        weights
    }

    /// The share of all bytes that some calls move.
    fn share_of(&self, calls: impl Iterator<Item = Call>) -> f64 {
        let bytes = |call: Call| call.bytes.max(1) as f64 * self.calls[&call].count;
        calls.map(bytes).sum::<f64>() / self.calls.keys().copied().map(bytes).sum::<f64>()
    }

    /// `calls` are in order.
    pub fn describe(&self, calls: &[Call]) -> String {
        let kind = |calls: &[Call]| {
            let (Call { collective, ranks, .. }, sizes) = (calls[0], || calls.iter().map(|call| call.bytes));
            let sizes = size_range(sizes().min().unwrap_or(0), sizes().max().unwrap_or(0));
            let percent = 100.0 * self.share_of(calls.iter().copied());
            format!("{collective} of {sizes} on {ranks} ranks ({percent:.2}% of the bytes)")
        };
        let kinds = calls.chunk_by(|a, b| (a.collective, a.ranks) == (b.collective, b.ranks));
        Vec::from_iter(kinds.map(kind)).join(", ")
    }
}

impl Usage {
    fn weight(&self) -> f64 {
        let times = self.exposed_us.zip(self.transfer_us).filter(|&(_, transfer_us)| transfer_us > 0.0);
        self.count
            * times.map_or(1.0, |(exposed_us, transfer_us)| (exposed_us / transfer_us).max(HIDDEN_WEIGHT))
    }
}

impl Call {
    /// How many times as long it takes as a call of another size, if time grows with size from where latency ends.
    pub(super) fn size_over(&self, bytes: u64) -> f64 {
        self.bytes.max(LATENCY_BYTES) as f64 / bytes.max(LATENCY_BYTES) as f64
    }

    pub(super) fn is_of(&self, collective: Collective, shape: Shape) -> bool {
        (self.collective, self.ranks) == (collective, shape.ranks)
            && self.nodes.is_none_or(|nodes| nodes == shape.nodes)
    }
}

/// Time is nearly a straight line in size, so a call counts as parts of calls at the sizes on either side. `None` if it
/// lies outside them.
pub(super) fn shares(sizes: &[u64], bytes: u64) -> Option<[(usize, f64); 2]> {
    let above = sizes.partition_point(|&size| size < bytes);
    let Some(&high) = sizes.get(above) else {
        let reach = (*sizes.last()? as f64 * (1.0 + ROUNDING)).max(LATENCY_BYTES as f64);
        return (bytes as f64 <= reach).then_some([(above - 1, 1.0), (above - 1, 0.0)]);
    };
    if high == bytes || above == 0 {
        return (high == bytes || high <= LATENCY_BYTES).then_some([(above, 1.0), (above, 0.0)]);
    }
    let share = (bytes - sizes[above - 1]) as f64 / (high - sizes[above - 1]) as f64;
    Some([(above - 1, 1.0 - share), (above, share)])
}

fn read_table(path: &Path, text: &str) -> Result<BTreeMap<Call, Usage>> {
    let mut calls = BTreeMap::<Call, Usage>::new();
    table::read(path, text, &COLUMNS, |record| {
        let bytes = record.size("bytes")?;
        let (collective, ranks) = (record.required("collective")?, record.required("ranks")?);
        let count: f64 = record.required("calls")?;
        if !(0.0..1e18).contains(&count) {
            return Err(record.fault("calls", format!("{count} is not a number of calls")));
        }
        let (nodes, dtype) = (record.optional("nodes")?, record.optional("dtype")?);
        let call = Call { collective, ranks, nodes, bytes, dtype, stride: record.optional("stride")? };
        calls.entry(call).or_default().count += count;
        Ok(())
    })?;
    Ok(calls)
}
