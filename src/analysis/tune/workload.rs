//! What a job really sends, from a CSV or from NCCL's log, and the weight that this gives each size.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use super::advice::Shape;
use super::series::Series;
use crate::collective::names::counted;
use crate::collective::{Collective, size};
use crate::error::{Error, Result};
use crate::run::table;
use crate::settings::{read_text_up_to, sheet};

/// The size of each of NCCL's data types, by its number.
const TYPE_BYTES: [u64; 12] = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1];
const COLUMNS: [&str; 4] = ["collective", "ranks", "bytes", "calls"];

#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub name: String,
    calls: BTreeMap<Call, f64>,
    /// The numbers of a log's lines that are about a call and could not be read.
    garbled: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call {
    pub collective: Collective,
    pub ranks: u32,
    /// `None` is any.
    pub nodes: Option<u32>,
    /// The larger buffer.
    pub bytes: u64,
}

impl Workload {
    pub fn read(path: &Path) -> Result<Self> {
        let mut text = read_text_up_to(path, table::MAX_FILE_BYTES)?;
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

    /// Gives every series its calls, and returns warnings about those that were not measured.
    pub(super) fn weigh(&self, series: &mut [Series]) -> Result<Vec<String>> {
        let mut weights: Vec<Vec<f64>> = series.iter().map(|series| vec![0.0; series.sizes.len()]).collect();
        let (mut unmeasured, mut too_large) = (BTreeMap::new(), 0);
        for (call, count) in self.calls() {
            let serving: Vec<usize> = (0..series.len())
                .filter(|&which| call.is_of(series[which].subject.collective, series[which].subject.shape))
                .collect();
            if serving.is_empty() {
                *unmeasured.entry((call.collective, call.ranks)).or_default() += count;
            }
            for &which in &serving {
                let sizes = &series[which].sizes;
                share_out(&mut weights[which], sizes, call.bytes, count / serving.len() as f64);
                too_large = too_large.max(if sizes.last() < Some(&call.bytes) { call.bytes } else { 0 });
            }
        }
        if weights.iter().flatten().all(|&weight| weight == 0.0) {
            let cause = format!("none of its calls was measured: {}", self.describe(&unmeasured));
            return Err(Error::invalid(&self.name, cause));
        }
        series.iter_mut().zip(weights).for_each(|(series, weights)| series.calls = Some(weights));
        let unmeasured = (!unmeasured.is_empty()).then(|| {
            format!("The limits also reach calls that were not measured: {}.", self.describe(&unmeasured))
        });
        let too_large = (too_large > 0).then(|| {
            format!(
                "The workload sends up to {}, beyond the sizes measured. No rule reaches that far.",
                size::format(too_large)
            )
        });
        let garbled = self.garbled.first().map(|first| {
            format!(
                "{}: {} could not be read, first line {first}.",
                self.name,
                counted(self.garbled.len(), "call")
            )
        });
        Ok(unmeasured.into_iter().chain(too_large).chain(garbled).collect())
    }

    /// How often the job makes one collective's calls, as calls at these sizes.
    pub(super) fn calls_at(&self, collective: Collective, shape: Shape, sizes: &[u64]) -> Vec<f64> {
        let mut weights = vec![0.0; sizes.len()];
        for (call, count) in self.calls().filter(|(call, _)| call.is_of(collective, shape)) {
            share_out(&mut weights, sizes, call.bytes, count);
        }
        weights
    }

    fn describe(&self, kinds: &BTreeMap<(Collective, u32), f64>) -> String {
        let total: f64 = self.calls.values().sum();
        let kind = |((collective, ranks), count): (&(Collective, u32), &f64)| {
            format!("{collective} on {ranks} ranks ({:.0}% of the calls)", 100.0 * count / total)
        };
        kinds.iter().map(kind).collect::<Vec<_>>().join(", ")
    }
}

impl Call {
    fn is_of(&self, collective: Collective, shape: Shape) -> bool {
        (self.collective, self.ranks) == (collective, shape.ranks)
            && self.nodes.is_none_or(|nodes| nodes == shape.nodes)
    }
}

/// Time is nearly a straight line in size, so a call counts as parts of calls at the sizes on either side.
fn share_out(weights: &mut [f64], sizes: &[u64], bytes: u64, count: f64) {
    match sizes.partition_point(|&size| size < bytes) {
        0 => weights[0] += count,
        above if above == sizes.len() => {
            weights[above - 1] += count * bytes as f64 / sizes[above - 1].max(1) as f64
        }
        above => {
            let share = (bytes - sizes[above - 1]) as f64 / (sizes[above] - sizes[above - 1]) as f64;
            weights[above - 1] += count * (1.0 - share);
            weights[above] += count * share;
        }
    }
}

fn read_table(path: &Path, text: &str) -> Result<BTreeMap<Call, f64>> {
    let mut calls = BTreeMap::new();
    table::read_saved(path, text, &COLUMNS, |line| {
        let bytes =
            size::parse(&line.required::<String>("bytes")?).map_err(|cause| line.fault("bytes", cause))?;
        let (collective, ranks) = (line.required("collective")?, line.required("ranks")?);
        let count: f64 = line.required("calls")?;
        if !(0.0..1e18).contains(&count) {
            return Err(line.fault("calls", format!("{count} is not a number of calls")));
        }
        *calls.entry(Call { collective, ranks, nodes: line.optional("nodes")?, bytes }).or_default() += count;
        Ok(())
    })?;
    Ok(calls)
}

/// Every rank logs its own calls, and each counts, so a log of one rank or of all gives the same proportions.
/// The text is in lower case.
fn read_log(path: &Path, text: &str) -> Result<(BTreeMap<Call, f64>, Vec<u32>)> {
    let (mut calls, mut nodes_of) = (BTreeMap::new(), HashMap::new());
    let mut garbled = Vec::new();
    for (line, number) in sheet::lines(text) {
        if let Some((before, fields)) =
            line.split_once("opcount").filter(|(before, _)| before.trim_end().ends_with(':'))
        {
            match logged_call(
                before.trim_end().trim_end_matches(':').split_whitespace().next_back().unwrap_or_default(),
                fields,
            ) {
                Some(Some(call)) => {
                    let nodes = communicator(line).and_then(|key| nodes_of.get(&key).copied());
                    *calls.entry(Call { nodes, ..call }).or_default() += 1.0;
                }
                Some(None) => {}
                None => garbled.push(number),
            }
        } else if let Some(nodes) = word_after(line, "nnodes").and_then(|nodes| nodes.parse::<u32>().ok()) {
            nodes_of.extend(communicator(line).map(|key| (key, nodes)));
        }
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

/// The process, as `host:pid`, and the address of the communicator that a line is about.
fn communicator(line: &str) -> Option<(&str, &str)> {
    let prefix = line.split_whitespace().take_while(|&word| word != "nccl");
    let thread = prefix.filter(|word| word.contains(':')).last()?;
    Some((thread.rsplit_once(':')?.0, word_after(line, "comm")?))
}

fn word_after<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    // Most lines lack the key, and splitting them would be slow.
    text.contains(key).then(|| text.split_whitespace().skip_while(|&word| word != key).nth(1))?
}
