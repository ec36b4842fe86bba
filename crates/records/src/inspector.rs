//! Reads the JSON lines of NCCL's Inspector plugin.

use std::collections::HashMap;
use std::io::{BufRead, Read};
use std::path::Path;

use serde::Deserialize;

use crate::{Call, Group, Operation, Record, Source, State};

/// A verbose line of 64 channels has some 20 KB.
const MOST_LINE_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
struct Line {
    header: Option<Header>,
    metadata: Option<Metadata>,
    #[serde(alias = "p2p_perf")]
    coll_perf: Option<Performance>,
}

#[derive(Deserialize)]
struct Header {
    id: String,
    comm_name: Option<String>,
    rank: u32,
    n_ranks: u32,
    nnodes: Option<u32>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash, Deserialize)]
struct Metadata {
    hostname: Option<String>,
    pid: Option<u32>,
}

#[derive(Deserialize)]
struct Performance {
    #[serde(alias = "p2p")]
    coll: String,
    coll_sn: Option<u64>,
    p2p_peer: Option<u32>,
    /// One rank's share.
    #[serde(alias = "p2p_msg_size_bytes")]
    coll_msg_size_bytes: u64,
    #[serde(alias = "p2p_exec_time_us")]
    coll_exec_time_us: f64,
    #[serde(alias = "p2p_timing_source")]
    coll_timing_source: Option<String>,
}

pub fn recognises(head: &[u8]) -> bool {
    let head = String::from_utf8_lossy(head);
    head.contains("\"inspector_output_format_version\"") || head.contains("\"coll_perf\"")
}

/// A line that cannot be read is left out.
pub fn read(path: &Path, input: &mut dyn BufRead) -> Vec<Record> {
    let (mut records, mut by_process) = (Vec::<Record>::new(), HashMap::<Metadata, Vec<usize>>::new());
    // From format 4.3, a header holds for the lines after it.
    let (mut process, mut place) = (Metadata::default(), None);
    let (mut bytes, mut is_cut_off, mut bad_lines) = (Vec::new(), false, 0);
    loop {
        bytes.clear();
        match Read::take(&mut *input, MOST_LINE_BYTES).read_until(b'\n', &mut bytes) {
            Ok(1..) => {}
            ended => break is_cut_off |= ended.is_err(),
        }
        let line = match serde_json::from_slice::<Line>(&bytes) {
            Ok(line) => line,
            Err(_) if bytes.trim_ascii().is_empty() => continue,
            Err(_) => {
                if bytes.ends_with(b"\n") {
                    bad_lines += 1
                } else {
                    is_cut_off = true
                }
                continue;
            }
        };
        process = line.metadata.unwrap_or(process);
        if let Some(header) = line.header {
            let own = by_process.entry(process.clone()).or_default();
            // A process that drives several GPUs has several ranks of one communicator.
            let is_another_rank =
                |group: &Group| group.name == header.id && group.position != Some(header.rank);
            let free = own.iter().copied().find(|&at| !records[at].groups.iter().any(is_another_rank));
            let at = free.unwrap_or_else(|| {
                own.push(records.len());
                records.push(Record {
                    host: process.hostname.clone(),
                    pid: process.pid,
                    ..Record::new(Source::Inspector, path)
                });
                records.len() - 1
            });
            place = Some((at, group_in(&mut records[at], header)));
        }
        if let Some((performance, (at, group))) = line.coll_perf.zip(place) {
            let call = performance.into_call(group, records[at].groups[group].size);
            records[at].calls.push(call);
        }
    }
    records.first_mut().into_iter().for_each(|record| record.bad_events = bad_lines);
    records.into_iter().map(|record| Record { is_cut_off, ..record }).collect()
}

fn group_in(record: &mut Record, header: Header) -> usize {
    record.groups.iter().position(|group| group.name == header.id).unwrap_or_else(|| {
        record.groups.push(Group {
            name: header.id,
            description: header.comm_name.filter(|name| !name.is_empty() && name != "unknown"),
            size: header.n_ranks,
            position: Some(header.rank),
            nodes: header.nnodes,
            ..Group::default()
        });
        record.groups.len() - 1
    })
}

impl Performance {
    fn into_call(self, group: usize, ranks: u32) -> Call {
        let operation = match self.coll.as_str() {
            "Send" => Operation::Send(self.p2p_peer),
            "Recv" => Operation::Recv(self.p2p_peer),
            name => name.parse().map_or(Operation::Unknown, Operation::Collective),
        };
        // The other sources are the host's guesses.
        let is_timed = self.coll_timing_source.is_none_or(|source| source == "kernel_gpu");
        Call {
            group: Some(group as u32),
            operation,
            bytes: operation
                .collective()
                .and_then(|it| self.coll_msg_size_bytes.checked_mul(it.most_blocks(ranks))),
            sequence: self.coll_sn,
            state: State::Completed,
            duration_us: Some(self.coll_exec_time_us).filter(|&time_us| is_timed && time_us >= 0.0),
            ..Call::default()
        }
    }
}
