//! What a job really sends, from a CSV or from NCCL's log, and the weight that this gives each size.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use collbench_core::collective::Collective;
use collbench_core::collective::names::counted;
use collbench_core::{Error, Result, table};

use super::calls::{LATENCY_BYTES, Shape};
use super::evidence::Series;
use crate::wording::size_range;

/// The size of each of NCCL's data types, by its number.
const TYPE_BYTES: [u64; 12] = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1];
const COLUMNS: [&str; 4] = ["collective", "ranks", "bytes", "calls"];
/// Calls with less of the bytes than this cost a job little, even if a limit slows them 30-fold.
const NEGLIGIBLE_SHARE: f64 = 0.001;

#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub name: String,
    calls: BTreeMap<Call, f64>,
    /// The numbers of a log's lines that are about a call and could not be read.
    garbled: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Call {
    pub collective: Collective,
    pub ranks: u32,
    /// `None` is any.
    pub nodes: Option<u32>,
    /// The larger buffer.
    pub bytes: u64,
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
    /// `path` is only for messages.
    pub fn parse(path: &Path, mut text: String) -> Result<Self> {
        text.make_ascii_lowercase();
        let (mut calls, garbled) = if text.contains("nccl info") || text.contains("[nranks=") {
            read_log(path, &text)?
        } else {
            (read_table(path, &text)?, Vec::new())
        };
        calls.retain(|_, calls| *calls > 0.0);
        if calls.is_empty() {
            let cause = "it lists no calls. A log needs NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=COLL";
            return Err(Error::invalid(path.display(), cause));
        }
        Ok(Self { name: path.display().to_string(), calls, garbled })
    }

    /// Each kind of call, and how often it is made.
    pub fn calls(&self) -> impl Iterator<Item = (Call, f64)> {
        self.calls.iter().map(|(&call, &count)| (call, count))
    }

    /// Gives every series its calls, and says which were not measured.
    pub(super) fn weigh(&self, series: &mut [Series]) -> Result<Coverage> {
        let mut weights: Vec<Vec<f64>> = series.iter().map(|series| vec![0.0; series.sizes.len()]).collect();
        let mut unmeasured = Vec::new();
        for (call, count) in self.calls() {
            let shares = |(which, series): (usize, &Series)| {
                let is_of = call.is_of(series.subject.collective, series.subject.shape);
                let shares = is_of.then(|| shares(&series.sizes, call.bytes))??;
                shares.iter().all(|&(at, _)| series.has_time(at)).then_some((which, shares))
            };
            let serving = Vec::from_iter(series.iter().enumerate().filter_map(shares));
            unmeasured.extend(serving.is_empty().then_some((call, count)));
            for (which, shares) in &serving {
                shares
                    .iter()
                    .for_each(|&(at, share)| weights[*which][at] += share * count / serving.len() as f64);
            }
        }
        let described = self.describe(&unmeasured);
        if weights.iter().flatten().all(|&weight| weight == 0.0) {
            return Err(Error::invalid(&self.name, format!("none of its calls was measured: {described}")));
        }
        series.iter_mut().zip(weights).for_each(|(series, weights)| series.calls = Some(weights));
        // The smallest calls run on one channel under any limit.
        let large = || unmeasured.iter().copied().filter(|(call, _)| call.bytes > LATENCY_BYTES);
        let is_at_risk = self.share_of(large()) > NEGLIGIBLE_SHARE;
        let warning = (!unmeasured.is_empty()).then(|| format!("Calls that were not measured: {described}."));
        let garbled = self.garbled.first().map(|first| {
            format!(
                "{}: {} could not be read, first line {first}.",
                self.name,
                counted(self.garbled.len(), "call")
            )
        });
        Ok(Coverage {
            measured_share: 1.0 - self.share_of(unmeasured.iter().copied()),
            at_risk: large().filter(|_| is_at_risk).map(|(call, _)| call.ranks).collect(),
            unmeasured: described,
            warnings: warning.into_iter().chain(garbled).collect(),
        })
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
    fn share_of(&self, calls: impl Iterator<Item = (Call, f64)>) -> f64 {
        let bytes = |(call, count): (Call, f64)| call.bytes.max(1) as f64 * count;
        calls.map(bytes).sum::<f64>() / self.calls().map(bytes).sum::<f64>()
    }

    /// `calls` are in order.
    fn describe(&self, calls: &[(Call, f64)]) -> String {
        let kind = |calls: &[(Call, f64)]| {
            let (Call { collective, ranks, .. }, sizes) =
                (calls[0].0, || calls.iter().map(|(call, _)| call.bytes));
            let sizes = size_range(sizes().min().unwrap_or(0), sizes().max().unwrap_or(0));
            let percent = 100.0 * self.share_of(calls.iter().copied());
            format!("{collective} of {sizes} on {ranks} ranks ({percent:.2}% of the bytes)")
        };
        let kinds = calls.chunk_by(|(a, _), (b, _)| (a.collective, a.ranks) == (b.collective, b.ranks));
        Vec::from_iter(kinds.map(kind)).join(", ")
    }
}

impl Call {
    fn is_of(&self, collective: Collective, shape: Shape) -> bool {
        (self.collective, self.ranks) == (collective, shape.ranks)
            && self.nodes.is_none_or(|nodes| nodes == shape.nodes)
    }
}

/// Time is nearly a straight line in size, so a call counts as parts of calls at the sizes on either side. `None` if it
/// lies outside them.
fn shares(sizes: &[u64], bytes: u64) -> Option<[(usize, f64); 2]> {
    let above = sizes.partition_point(|&size| size < bytes);
    let high = *sizes.get(above)?;
    if high == bytes || above == 0 {
        return (high == bytes || high <= LATENCY_BYTES).then_some([(above, 1.0), (above, 0.0)]);
    }
    let share = (bytes - sizes[above - 1]) as f64 / (high - sizes[above - 1]) as f64;
    Some([(above - 1, 1.0 - share), (above, share)])
}

fn read_table(path: &Path, text: &str) -> Result<BTreeMap<Call, f64>> {
    let mut calls = BTreeMap::new();
    table::read(path, text, &COLUMNS, |record| {
        let bytes = record.size("bytes")?;
        let (collective, ranks) = (record.required("collective")?, record.required("ranks")?);
        let count: f64 = record.required("calls")?;
        if !(0.0..1e18).contains(&count) {
            return Err(record.fault("calls", format!("{count} is not a number of calls")));
        }
        *calls.entry(Call { collective, ranks, nodes: record.optional("nodes")?, bytes }).or_default() +=
            count;
        Ok(())
    })?;
    Ok(calls)
}

/// Every rank logs its own calls, so each kind of call counts as often as the rank that made it most often did.
/// The text is in lower case.
fn read_log(path: &Path, text: &str) -> Result<(BTreeMap<Call, f64>, Vec<u32>)> {
    let (mut by_rank, mut nodes_of, mut gpu_of) = (HashMap::<_, f64>::new(), HashMap::new(), HashMap::new());
    let mut garbled = Vec::new();
    for (line, number) in table::lines(text) {
        if let Some((before, fields)) =
            line.split_once("opcount").filter(|(before, _)| before.trim_end().ends_with(':'))
        {
            match logged_call(
                before.trim_end().trim_end_matches(':').split_whitespace().next_back().unwrap_or_default(),
                fields,
            ) {
                Some(Some(call)) => {
                    let key = communicator(line);
                    let nodes = key.and_then(|key| nodes_of.get(&key).copied());
                    // One thread may drive several GPUs, and its lines all show its own.
                    let gpu = key.and_then(|key| gpu_of.get(&key).copied()).or_else(|| current_gpu(line));
                    *by_rank.entry((process(line), gpu, Call { nodes, ..call })).or_default() += 1.0;
                }
                Some(None) => {}
                None => garbled.push(number),
            }
        } else if line.contains("nnodes") || line.contains("cudadev") {
            let number = |key| communicator(line).zip(word_after(line, key)?.parse::<u32>().ok());
            nodes_of.extend(number("nnodes"));
            gpu_of.extend(number("cudadev"));
        }
    }
    let mut calls = BTreeMap::<Call, f64>::new();
    for ((.., call), count) in by_rank {
        let most = calls.entry(call).or_default();
        *most = count.max(*most);
    }
    // Ranks that share a file garble a few of each other's lines, so only a log with no good line is refused.
    match garbled.first().filter(|_| calls.is_empty()) {
        Some(number) => Err(Error::invalid(
            format_args!("{}:{number}", path.display()),
            "a call needs its `count`, a known `datatype` and `[nranks=N]`",
        )),
        None => Ok((calls, garbled)),
    }
}

/// `None` if the line cannot be read, and `Some(None)` for a call that does not count, such as the receive that
/// matches a send.
fn logged_call(name: &str, fields: &str) -> Option<Option<Call>> {
    let collective = match name {
        "send" => Collective::SendRecv,
        _ => match name.parse() {
            Ok(collective) => collective,
            Err(_) => return Some(None),
        },
    };
    let number = |key| word_after(fields, key)?.parse::<u64>().ok();
    let ranks =
        fields.split_once("[nranks=")?.1.split_whitespace().next()?.trim_end_matches(']').parse().ok()?;
    let element_bytes = TYPE_BYTES.get(number("datatype")? as usize)?;
    let bytes = number("count")?.checked_mul(element_bytes * collective.most_blocks(ranks))?;
    Some((ranks > 1).then_some(Call { collective, ranks, nodes: None, bytes }))
}

/// The process, and the address of the communicator that a line is about.
fn communicator(line: &str) -> Option<(&str, &str)> {
    Some((process(line)?, word_after(line, "comm")?))
}

/// As `host:pid`, from a line that starts `host:pid:thread [gpu] nccl info`.
fn process(line: &str) -> Option<&str> {
    Some(prefix(line).filter(|word| word.contains(':')).last()?.rsplit_once(':')?.0)
}

fn current_gpu(line: &str) -> Option<u32> {
    prefix(line).last()?.strip_prefix('[')?.strip_suffix(']')?.parse().ok()
}

fn prefix(line: &str) -> impl Iterator<Item = &str> {
    line.split_whitespace().take_while(|&word| word != "nccl")
}

fn word_after<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    // Most lines lack the key, and splitting them would be slow.
    text.contains(key).then(|| text.split_whitespace().skip_while(|&word| word != key).nth(1))?
}
