//! PyTorch's Flight Recorder dumps: one rank's latest calls and their states, as a pickle or as JSON.

mod batches;
mod liveness;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use collbench_core::collective::{Collective, size};
use serde::Deserialize;

use crate::json_stream::{contains, is_object_with};
use crate::pickle::Pickle;
use crate::pytorch::{self, Buffers};
use crate::{Call, Counters, Frame, Group, Operation, Record, Source, State};

/// A dump is read whole. The usual 2,000 entries take about 1 MiB.
const MAX_BYTES: u64 = 256 << 20;

#[derive(Deserialize)]
struct Dump<'a> {
    #[serde(alias = "nccl_version")]
    comm_lib_version: Option<String>,
    #[serde(default)]
    pg_config: BTreeMap<String, Config>,
    /// By the rank's own number for the group.
    #[serde(default)]
    pg_status: BTreeMap<String, Status>,
    #[serde(default, borrow)]
    entries: Vec<Entry<'a>>,
}

#[derive(Deserialize)]
struct Config {
    #[serde(default)]
    desc: String,
    ranks: String,
}

#[derive(Deserialize)]
struct Status {
    last_enqueued_collective: Number,
    last_completed_collective: Number,
}

/// JSON quotes it. It is -1 before the first call.
#[derive(Deserialize)]
#[serde(untagged)]
enum Number {
    Plain(i64),
    Quoted(String),
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
struct Entry<'a> {
    record_id: u64,
    pg_id: Option<u64>,
    /// Its name and description.
    #[serde(borrow)]
    process_group: (Text<'a>, Text<'a>),
    #[serde(alias = "seq_id")]
    collective_seq_id: u64,
    #[serde(default)]
    p2p_seq_id: u64,
    #[serde(default)]
    is_p2p: bool,
    #[serde(borrow)]
    profiling_name: Cow<'a, str>,
    input_sizes: Vec<Vec<u64>>,
    output_sizes: Vec<Vec<u64>>,
    #[serde(default, borrow)]
    input_dtypes: Vec<Text<'a>>,
    #[serde(default, borrow)]
    output_dtypes: Vec<Text<'a>>,
    #[serde(borrow)]
    state: Cow<'a, str>,
    #[serde(default)]
    retired: bool,
    time_created_ns: Option<i64>,
    time_discovered_started_ns: Option<i64>,
    time_discovered_completed_ns: Option<i64>,
    timeout_ms: Option<i64>,
    duration_ms: Option<f64>,
}

#[derive(Deserialize)]
struct StackFrame {
    name: String,
    filename: String,
    line: u64,
}

pub fn recognises(head: &[u8]) -> bool {
    const KEYS: [&str; 5] =
        ["pg_config", "pg_status", "collective_seq_id", "comm_lib_version", "profiling_name"];
    match head {
        [0x80, 2..=5, ..] => KEYS.iter().any(|key| contains(head, key.as_bytes())),
        _ => is_object_with(head, &KEYS),
    }
}

/// A dump that is cut off gives nothing, since its last calls are the ones that matter.
pub fn read(path: &Path, input: &mut dyn Read) -> io::Result<Record> {
    let mut bytes = Vec::with_capacity(1 << 20);
    if input.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other(format!("the dump is larger than {}", size::format(MAX_BYTES))));
    }
    if bytes.first() != Some(&0x80) {
        return record(path, serde_json::from_slice(&bytes)?, |_| None);
    }
    let pickle = Pickle::parse(&bytes)?;
    let dump = Dump::deserialize(pickle.root()).map_err(io::Error::other)?;
    let entries = pickle.root().get("entries");
    record(path, dump, |index| Vec::deserialize(entries?.at(index)?.get("frames")?).ok())
}

fn record(
    path: &Path,
    mut dump: Dump,
    frames: impl Fn(usize) -> Option<Vec<StackFrame>>,
) -> io::Result<Record> {
    let rank = rank_in_name(path).ok_or_else(|| {
        io::Error::other(
            "only its name can give a dump's rank, so it must end with that, as in `trace_rank_3`",
        )
    })?;
    let (groups, indices) = groups(&dump);
    batches::share_states(&mut dump.entries, &groups, &indices);
    if let Some(group) =
        groups.iter().find(|group| !group.members.is_empty() && !group.members.contains(&rank))
    {
        let cause = format!("its name says rank {rank}, which is no member of its group {}", group.name);
        return Err(io::Error::other(cause));
    }
    let whole_job = groups.iter().find(|group| group.description.as_deref() == Some("default_pg"));
    Ok(Record {
        rank: Some(rank),
        world: whole_job.map(|group| group.size).filter(|size| *size > 0),
        nccl_version: dump.comm_lib_version.clone().filter(|version| !version.is_empty()),
        calls: calls(&dump, &groups, &indices, frames),
        groups,
        has_first_call: dump
            .entries
            .first()
            .is_some_and(|first| first.record_id == 0 && first.collective_seq_id <= 1),
        liveness: liveness::of(path, &dump.entries),
        ..Record::new(Source::FlightRecorder, path)
    })
}

/// The number after `rank` in the file's name, or else the last. PyTorch appends it to a prefix that a job may choose.
fn rank_in_name(path: &Path) -> Option<u32> {
    let name = path.file_name()?.to_str()?.to_ascii_lowercase();
    let after_rank = name.rmatch_indices("rank").find_map(|(at, word)| {
        let before = name[..at].trim_end_matches(['_', '-']);
        let after = name[at + word.len()..].trim_start_matches(['_', '-', '.', '=']);
        let number = after.split(|each: char| !each.is_ascii_digit()).next()?.parse().ok();
        number.filter(|_| !before.ends_with("node") && !before.ends_with("local"))
    });
    let mut numbers = name.rsplit(|each: char| !each.is_ascii_digit());
    after_rank.or_else(|| numbers.find(|digits| !digits.is_empty())?.parse().ok())
}

/// The groups, and the index of each entry's.
fn groups(dump: &Dump) -> (Vec<Group>, Vec<u32>) {
    let group = |name: &str, description: &str, members: Vec<u32>| Group {
        name: name.into(),
        description: pytorch::description(description),
        size: members.len() as u32,
        members: members.into(),
        ..Group::default()
    };
    let mut groups = Vec::new();
    let mut by_name = foldhash::HashMap::default();
    for (name, config) in &dump.pg_config {
        by_name.insert(name.as_str(), groups.len());
        groups.push(group(name, &config.desc, pytorch::list(&config.ranks)));
    }
    let mut by_id = BTreeMap::new();
    let mut indices = Vec::with_capacity(dump.entries.len());
    for entry in &dump.entries {
        let (Text(name), Text(description)) = &entry.process_group;
        let index = *by_name.entry(name).or_insert_with(|| {
            groups.push(group(name, description, Vec::new()));
            groups.len() - 1
        });
        by_id.extend(entry.pg_id.map(|id| (id, index)));
        indices.push(index as u32);
    }
    let statuses = BTreeMap::from_iter(
        dump.pg_status.iter().filter_map(|(id, status)| Some((id.parse().ok()?, status))),
    );
    let in_order = by_order_of_creation(&groups, statuses.keys().copied().collect());
    let by_id =
        in_order.filter(|all| by_id.iter().all(|(id, index)| all.get(id) == Some(index))).unwrap_or(by_id);
    for (id, index) in by_id {
        groups[index].counters = statuses.get(&id).and_then(|status| status.counters());
    }
    (groups, indices)
}

/// Pairs the numbers in `pg_status` with groups, for a dump that has no entry to say so. Both those numbers and
/// PyTorch's usual names count up as groups are made.
fn by_order_of_creation(groups: &[Group], ids: Vec<u64>) -> Option<BTreeMap<u64, usize>> {
    let numbered =
        groups.iter().enumerate().map(|(index, group)| Some((group.name.parse::<u32>().ok()?, index)));
    let numbered: BTreeMap<u32, usize> = numbered.collect::<Option<_>>()?;
    (numbered.len() == ids.len()).then(|| ids.into_iter().zip(numbered.into_values()).collect())
}

impl Status {
    fn counters(&self) -> Option<Counters> {
        let value = |number: &Number| match number {
            Number::Plain(value) => Some((*value).max(0) as u64),
            Number::Quoted(text) => Some(text.parse::<i64>().ok()?.max(0) as u64),
        };
        let issued = value(&self.last_enqueued_collective)?;
        Some(Counters { issued, completed: value(&self.last_completed_collective)? })
    }
}

fn calls(
    dump: &Dump,
    groups: &[Group],
    indices: &[u32],
    frames: impl Fn(usize) -> Option<Vec<StackFrame>>,
) -> Vec<Call> {
    // Stacks are large, and only these are ever shown.
    const MOST_STACKS: usize = 64;
    let mut stacks_left = MOST_STACKS;
    let mut operations = foldhash::HashMap::default();
    let mut calls = Vec::<Call>::with_capacity(dump.entries.len());
    // Where the calls with the latest group and sequence number begin.
    let mut batch = 0;
    for (index, (entry, &group)) in dump.entries.iter().zip(indices).enumerate() {
        if index == 0 || !entry.shares_number_with(&dump.entries[index - 1]) {
            batch = close_batch(&mut calls, batch, None);
        }
        if entry.closes_batch() && batch < calls.len() {
            // The ring may have forgotten the start of the first batch.
            let is_partial = batch == 0 && dump.entries[0].record_id > 0;
            batch = close_batch(&mut calls, batch, Some((entry, is_partial)));
            continue;
        }
        let members = &groups[group as usize].members;
        let operation =
            *operations.entry((group, &entry.profiling_name)).or_insert_with(|| entry.operation(members));
        let mut call = entry.call(operation, group, members.len() as u32);
        if (call.state.is_unfinished() && stacks_left > 0) || index + 1 == dump.entries.len() {
            stacks_left = stacks_left.saturating_sub(1);
            call.stack = frames(index).filter(|frames| !frames.is_empty()).map(stack);
        }
        calls.push(call);
    }
    close_batch(&mut calls, batch, None);
    // A back end that cannot see completions retires every call as it is issued.
    let is_blind = dump.entries.iter().all(|entry| entry.retired && entry.state == "scheduled")
        && !groups
            .iter()
            .filter_map(|group| group.counters)
            .any(|last| (1..last.issued).contains(&last.completed));
    if is_blind {
        calls.iter_mut().for_each(|call| call.state = State::Unknown);
    }
    calls
}

/// Gives a coalesced batch the time of the entry that closes it. Collectives of one kind become one call. Returns where
/// the next batch begins.
fn close_batch(calls: &mut Vec<Call>, from: usize, closing: Option<(&Entry, bool)>) -> usize {
    let batch = &mut calls[from..];
    if batch.is_empty() || (batch.len() == 1 && closing.is_none()) {
        return calls.len();
    }
    batch[0].duration_us = closing.and_then(|(entry, _)| entry.duration_us());
    if !batch[0].operation.is_send_or_recv() {
        let is_partial = closing.is_none_or(|(_, is_partial)| is_partial);
        let total = batch.iter().try_fold(0, |total: u64, call| total.checked_add(call.bytes?));
        batch[0].bytes = total.filter(|_| !is_partial);
        if is_partial && from == 0 {
            batch[0].operation = Operation::Unknown;
        }
        calls.truncate(from + 1);
    }
    calls.len()
}

fn stack(frames: Vec<StackFrame>) -> Arc<Vec<Frame>> {
    let frame = |frame: StackFrame| Frame { function: frame.name, file: frame.filename, line: frame.line };
    Arc::new(frames.into_iter().map(frame).collect())
}

impl Entry<'_> {
    /// From a name such as `nccl:all_reduce`, `nccl:send 0->3` or `nccl:recv 3<-0`.
    fn operation(&self, members: &[u32]) -> Operation {
        let name = self.profiling_name.split_once(':').map_or(&*self.profiling_name, |(_, name)| name);
        let peer = |arrow| members.get(name.split_once(arrow)?.1.trim().parse::<usize>().ok()?).copied();
        match pytorch::operation(name) {
            Operation::Send(_) => Operation::Send(peer("->")),
            Operation::Recv(_) => Operation::Recv(peer("<-")),
            Operation::Unknown if self.is_p2p => Operation::Collective(Collective::SendRecv),
            operation => operation,
        }
    }

    fn call(&self, operation: Operation, group: u32, ranks: u32) -> Call {
        let elements = |shapes: &[Vec<u64>]| {
            let each = shapes.iter().map(|shape| shape.iter().copied().fold(1, u64::saturating_mul));
            each.fold(0, u64::saturating_add)
        };
        let buffers = Buffers {
            dtype: self.input_dtypes.first().or(self.output_dtypes.first()).map_or("", |name| &name.0),
            input_elements: elements(&self.input_sizes),
            output_elements: elements(&self.output_sizes),
        };
        let is_uneven = buffers.input_elements != buffers.output_elements;
        Call {
            group: Some(group),
            operation: match operation {
                Operation::Collective(Collective::AllToAll) if is_uneven => {
                    Operation::Collective(Collective::AllToAllV)
                }
                _ => operation,
            },
            dtype: buffers.dtype(),
            // Gloo's calls can hang a job too, but are none of NCCL's traffic.
            bytes: buffers.bytes(operation, ranks).filter(|_| !self.profiling_name.starts_with("gloo:")),
            sequence: Some(if operation.is_send_or_recv() {
                self.p2p_seq_id
            } else {
                self.collective_seq_id
            }),
            state: self.state(),
            issued_us: self.issued_ns().map(|ns| ns as f64 / 1e3),
            duration_us: self.duration_us(),
            ..Call::default()
        }
    }

    fn state(&self) -> State {
        match &*self.state {
            "scheduled" => State::Scheduled,
            "started" => State::Started,
            "completed" => State::Completed,
            _ => State::Unknown,
        }
    }

    fn duration_us(&self) -> Option<f64> {
        self.duration_ms.map(|ms| ms * 1e3).filter(|us| us.is_finite() && *us > 0.0)
    }
}
