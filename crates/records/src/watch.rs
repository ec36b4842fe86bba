//! Writes and reads what `collbench watch` keeps of one rank: a line of JSON with its groups, and one for each call.

use std::io::{self, BufRead, Read, Write};
use std::path::Path;

use collbench_core::collective::{Collective, DataType};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Call, Counters, Group, Liveness, Operation, Record, Source, State};

const FORMAT: u32 = 1;
const MOST_LINE_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    /// The format.
    collbench_watch: u32,
    host: Option<String>,
    rank: Option<u32>,
    world: Option<u32>,
    liveness: Liveness,
    lost_calls: u64,
    /// The lines that follow.
    calls: usize,
    groups: Vec<StoredGroup>,
}

#[derive(Serialize, Deserialize)]
struct StoredGroup {
    name: String,
    description: Option<String>,
    size: u32,
    position: Option<u32>,
    nodes: Option<u32>,
    counters: Option<Counters>,
}

/// The group, sequence number, operation, type, size, state, time of issue and duration.
type Line = (u32, u64, StoredOperation, Option<DataType>, Option<u64>, State, f64, Option<f64>);

/// A peer is a position in the group.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum StoredOperation {
    Collective(Collective),
    Send { to: u32 },
    Recv { from: u32 },
    Unknown,
}

/// The record must not yet have been through [`Records::of`](crate::Records::of), which renumbers peers.
pub fn write(record: &Record, out: &mut dyn Write) -> io::Result<()> {
    let stored = |Group { name, description, size, position, nodes, counters, .. }| StoredGroup {
        name,
        description,
        size,
        position,
        nodes,
        counters,
    };
    let header = Header {
        collbench_watch: FORMAT,
        host: record.host.clone(),
        rank: record.rank,
        world: record.world,
        liveness: record.liveness,
        lost_calls: record.lost_calls,
        calls: record.calls.len(),
        groups: record.groups.iter().cloned().map(stored).collect(),
    };
    write_line(out, &header)?;
    record.calls.iter().try_for_each(|call| {
        let operation = match call.operation {
            Operation::Collective(collective) => StoredOperation::Collective(collective),
            Operation::Send(Some(to)) => StoredOperation::Send { to },
            Operation::Recv(Some(from)) => StoredOperation::Recv { from },
            _ => StoredOperation::Unknown,
        };
        let (group, sequence) = (call.group.unwrap_or_default(), call.sequence.unwrap_or_default());
        let issued_us = call.issued_us.unwrap_or_default();
        let line: Line =
            (group, sequence, operation, call.dtype, call.bytes, call.state, issued_us, call.duration_us);
        write_line(out, &line)
    })
}

fn write_line(out: &mut dyn Write, line: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, line)?;
    out.write_all(b"\n")
}

pub(crate) fn recognises(head: &[u8]) -> bool {
    head.starts_with(b"{\"collbench_watch\"")
}

/// A damaged file is refused whole, since a rank whose last calls are lacking would seem to be the one that is missing.
pub(crate) fn read(path: &Path, input: &mut dyn BufRead) -> io::Result<Record> {
    let header: Header = read_line(input, 1)?;
    if header.collbench_watch != FORMAT {
        let format = header.collbench_watch;
        return Err(io::Error::other(format!("its format is {format}, and this release reads {FORMAT}")));
    }
    let group = |StoredGroup { name, description, size, position, nodes, counters }| Group {
        name,
        description,
        size,
        position,
        nodes,
        counters,
        ..Group::default()
    };
    let groups = Vec::from_iter(header.groups.into_iter().map(group));
    let call = |at: usize| {
        let (group, sequence, operation, dtype, bytes, state, issued_us, duration_us): Line =
            read_line(input, at + 2)?;
        let operation = match operation {
            StoredOperation::Collective(collective) => Operation::Collective(collective),
            StoredOperation::Send { to } => Operation::Send(Some(to)),
            StoredOperation::Recv { from } => Operation::Recv(Some(from)),
            StoredOperation::Unknown => Operation::Unknown,
        };
        if group as usize >= groups.len() || duration_us.is_some_and(|us| us < 0.0) {
            return Err(io::Error::other(format!("line {} has no such group, or a negative time", at + 2)));
        }
        let (group, sequence, issued_us) = (Some(group), Some(sequence), Some(issued_us));
        Ok(Call {
            group,
            operation,
            dtype,
            bytes,
            sequence,
            state,
            issued_us,
            duration_us,
            ..Call::default()
        })
    };
    let calls = (0..header.calls).map(call).collect::<io::Result<_>>()?;
    let Header { host, rank, world, liveness, lost_calls, .. } = header;
    Ok(Record { host, rank, world, liveness, lost_calls, groups, calls, ..Record::new(Source::Watch, path) })
}

fn read_line<T: DeserializeOwned>(input: &mut dyn BufRead, number: usize) -> io::Result<T> {
    let mut bytes = Vec::new();
    Read::take(input, MOST_LINE_BYTES).read_until(b'\n', &mut bytes)?;
    serde_json::from_slice(&bytes).map_err(|cause| match cause.is_eof() {
        true => io::ErrorKind::UnexpectedEof.into(),
        false => io::Error::other(format!("line {number} cannot be read")),
    })
}
