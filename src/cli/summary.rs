//! What `sweep` prints: the best choice for each size, or the plan of a dry run.

mod beside;
mod ceiling;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use serde_json::json;

use super::{Verdict, columns};
use crate::analysis::wording::hosts;
use crate::collective::names::counted;
use crate::collective::{Backend, Placement, Protocol, size};
use crate::error::{Error, Result};
use crate::run::{Buffers, Cell, Engine, Row, Split, Status, StoredTopology, Timing, slowest};
use crate::sweep::{Plan, Sweep};
use ceiling::Share;

pub struct Summary {
    /// What the figures were measured on, and so what they can say.
    setting: String,
    shared_gpu: bool,
    virtual_nodes: bool,
    counts: BTreeMap<Status, u64>,
    winners: Vec<Winner>,
    beside: Vec<beside::Line>,
    first_skip: Option<String>,
    topologies: Vec<StoredTopology>,
}

/// The fastest cell of a group of rivals.
struct Winner {
    row: Row,
    timing: Timing,
    /// How many other settings have an interval that overlaps its own.
    ties: usize,
    /// The time of the engine's own choice.
    auto_us: Option<f64>,
}

impl Summary {
    pub fn new(Sweep { plan, layout, topologies, .. }: &Sweep) -> Self {
        let (nodes, hosts, devices) = (plan.nodes, layout.hosts().len(), &layout.devices);
        let ranks = counted(plan.ranks, "rank");
        let mut setting = match (plan.backend, plan.shared_gpu) {
            (Backend::Cpu, _) => format!("{ranks} on the CPU"),
            (_, true) => format!(
                "{} ranks sharing {}, so no link between GPUs is measured",
                plan.ranks,
                devices[0].name()
            ),
            (_, false) => format!("{ranks} on {}", devices[0].name()),
        };
        match (plan.virtual_nodes, layout.seating.is_one_host) {
            (true, true) => setting += &format!("; {nodes} virtual nodes on one machine"),
            (true, false) => setting += &format!("; {nodes} virtual nodes on {hosts} hosts"),
            (false, false) => setting += &format!("; {nodes} nodes"),
            (false, true) => {}
        }
        Self {
            setting,
            shared_gpu: plan.shared_gpu,
            virtual_nodes: plan.virtual_nodes,
            counts: BTreeMap::new(),
            winners: Vec::new(),
            beside: Vec::new(),
            first_skip: None,
            topologies: topologies.clone(),
        }
    }

    /// Takes in a run's rows. Of a split's groups, the slowest competes.
    pub fn add(&mut self, rows: &[Row]) {
        for row in rows {
            *self.counts.entry(row.status).or_default() += 1;
            if row.status == Status::Skipped {
                self.first_skip.get_or_insert_with(|| row.note.clone());
            }
        }
        let contest = |row: &Row| (row.cell.bytes, title(row));
        for rivals in slowest(rows).chunk_by(|a, b| contest(a) == contest(b)) {
            self.add_winner(rivals);
            self.beside.extend(beside::lines(rivals));
        }
    }

    fn add_winner(&mut self, rivals: &[&Row]) {
        let timed = || rivals.iter().filter_map(|&row| Some((row, row.timing?)));
        let Some((best, timing)) = timed().min_by(|(_, a), (_, b)| a.median_us.total_cmp(&b.median_us))
        else {
            return;
        };
        let mut tied: Vec<_> = timed()
            .filter(|(row, other)| row.used != best.used && other.low_us <= timing.high_us)
            .map(|(row, _)| format!("{:?}", row.used))
            .collect();
        tied.sort();
        tied.dedup();
        let is_auto = |cell: &Cell| cell.algorithm == "auto" && cell.channels.is_none();
        let auto_us = timed().find(|(row, _)| is_auto(&row.cell)).map(|(_, timing)| timing.median_us);
        self.winners.push(Winner { row: best.clone(), timing, ties: tied.len(), auto_us });
    }

    fn cells(&self) -> u64 {
        self.counts.values().sum()
    }

    pub fn verdict(&self) -> Result<Verdict> {
        match self.counts.keys().filter(|&&status| status != Status::Skipped).max() {
            None => Err(Error::Unsupported(format!(
                "no cell could run: {}",
                self.first_skip.as_deref().unwrap_or_default()
            ))),
            Some(Status::Ok) => Ok(Verdict::Sound),
            Some(_) => Ok(Verdict::Fault),
        }
    }

    fn shares(&self) -> Vec<Share> {
        ceiling::shares(&self.topologies, self.winners.iter().map(|winner| &winner.row))
    }

    pub fn table(&self, out: &Path) -> String {
        let mut text = format!("{}.\n", self.setting);
        let mut sections: Vec<(String, Vec<&Winner>)> = Vec::new();
        for winner in &self.winners {
            let title = title(&winner.row);
            match sections.iter_mut().rfind(|(other, _)| *other == title) {
                Some((_, winners)) => winners.push(winner),
                None => sections.push((title, vec![winner])),
            }
        }
        for (title, winners) in sections {
            let header = [
                "size",
                "algorithm",
                "protocol",
                "channels",
                "time (us)",
                "busbw (GB/s)",
                "gain on auto",
                "ties",
                if winners[0].row.cell.split == Split::None { "" } else { "slowest group" },
            ]
            .map(String::from);
            let lines: Vec<[String; 9]> =
                [header].into_iter().chain(winners.into_iter().map(Winner::fields)).collect();
            let _ = write!(text, "\n{title}\n{}", columns(&lines));
        }
        text += &beside::tables(&self.beside);
        self.shares().iter().for_each(|share| _ = write!(text, "\n{share}"));
        let counts: Vec<String> =
            self.counts.iter().map(|(status, count)| format!("{count} {status}")).collect();
        text + &format!(
            "\n{}: {}. The rows are in {}.",
            counted(self.cells(), "cell"),
            counts.join(", "),
            out.join("results.csv").display()
        )
    }

    pub fn json(&self, out: &Path) -> serde_json::Value {
        let best = self.winners.iter().map(|Winner { row, timing, ties, auto_us }| {
            let Cell { number, collective, dtype, op, root, placement, aggregate, launch, bytes, .. } = row.cell;
            let used = &row.used;
            json!({
                "engine": row.cell.engine, "nccl_version": row.cell.nccl_version, "buffers": row.cell.buffers,
                "cell": number, "collective": collective, "dtype": dtype, "op": op, "root": root, "placement": placement,
                "aggregate": aggregate, "launch": launch, "bytes": bytes,
                "split": row.cell.split, "group": row.cell.group, "ranks": row.cell.ranks, "nodes": row.cell.nodes,
                "algorithm": used.algorithm, "protocol": used.protocol,
                "channels": used.channels, "time_us": timing.median_us,
                "busbw_gb_s": row.bus_bandwidth().map(|rate| rate / 1e9), "auto_time_us": auto_us, "ties": ties,
            })
        });
        let counts: BTreeMap<&str, u64> = Status::ALL
            .iter()
            .map(|status| (status.name(), self.counts.get(status).copied().unwrap_or(0)))
            .collect();
        let (out, best) = (out.to_string_lossy(), Vec::from_iter(best));
        json!({ "out": out, "shared_gpu": self.shared_gpu, "virtual_nodes": self.virtual_nodes, "cells": counts, "best": best,
            "ceilings": self.shares() })
    }
}

impl Winner {
    fn fields(&self) -> [String; 9] {
        // What NCCL does not report is shown as what it was asked for.
        let (cell, used) = (&self.row.cell, &self.row.used);
        [
            size::format(self.row.cell.bytes),
            used.algorithm.as_ref().unwrap_or(&cell.algorithm).clone(),
            used.protocol.or(cell.protocol).map_or("auto", Protocol::name).into(),
            used.channels.or(cell.channels).map_or("auto".into(), |channels| channels.to_string()),
            format!("{:.2}", self.timing.median_us),
            format!("{:.2}", self.row.bus_bandwidth().unwrap_or_default() / 1e9),
            self.auto_us.map_or("-".into(), |auto_us| format!("{:.2}x", auto_us / self.timing.median_us)),
            self.ties.to_string(),
            if cell.split == Split::None {
                String::new()
            } else {
                format!("{} ({})", cell.group, hosts(&self.row.venue.nodes))
            },
        ]
    }
}

pub fn dry_run(plan: &Plan, as_json: bool) -> String {
    let seconds = plan.census.expected_time.as_secs_f64().ceil();
    let memory = plan.census.arena_bytes;
    if as_json {
        let cells = Vec::from_iter(plan.cells().map(|planned| json!({ "cell": planned.cell.number, "what": describe(&planned.cell), "skipped": planned.skip })));
        return format!(
            "{:#}",
            json!({ "cells": cells, "buffer_bytes_per_rank": memory, "expected_seconds": seconds })
        );
    }
    let mut text = String::new();
    for planned in plan.cells() {
        let skip = planned.skip.as_ref().map_or(String::new(), |reason| format!("  (skipped: {reason})"));
        let _ = writeln!(text, "{:>6}  {}{skip}", planned.cell.number, describe(&planned.cell));
    }
    let memory = size::format(memory.next_multiple_of(1 << 20));
    text + &format!(
        "{} on {}, {memory} of buffers for each rank, roughly {seconds} s.",
        counted(plan.census.cells, "cell"),
        counted(plan.ranks, "rank")
    )
}

/// A cell in a line.
pub fn describe(cell: &Cell) -> String {
    let protocol = cell.protocol.map_or("auto", |protocol| protocol.name());
    let channels = cell.channels.map_or("auto".into(), |channels| channels.to_string());
    let threads = cell.threads.map_or(String::new(), |threads| format!(", {threads} threads"));
    let engine = if cell.engine == Engine::Native && cell.buffers == Buffers::Plain {
        String::new()
    } else {
        format!("{}: ", runner(cell))
    };
    let group = match cell.split {
        Split::None => String::new(),
        split => format!(", split {split}, group {}", cell.group),
    };
    format!(
        "{engine}{}, {}, {} {protocol}, {}{threads}{group}",
        workload(cell),
        size::format(cell.bytes),
        cell.algorithm,
        counted(channels, "channel")
    )
}

/// A row that went wrong, in a line.
pub fn fault(row: &Row) -> String {
    let place =
        if row.cell.split == Split::None { String::new() } else { format!(" ({})", hosts(&row.venue.nodes)) };
    format!("{}: {}{place}: {}", row.status, describe(&row.cell), row.note)
}

/// The heading of the table that a row competes for.
fn title(Row { cell, .. }: &Row) -> String {
    let title = format!("{}: {}", runner(cell), workload(cell));
    let (ranks, nodes) = (counted(cell.ranks as usize, "rank"), counted(cell.nodes as usize, "node"));
    match cell.split {
        Split::None => title,
        split => format!("{title}; split {split}, groups of {ranks} on {nodes}"),
    }
}

/// A cell's engine, with its version and kind of buffer. Each has its own best choice.
fn runner(cell: &Cell) -> String {
    let mut text =
        cell.nccl_version.as_ref().map_or("Native engine".into(), |version| format!("NCCL {version}"));
    text.extend((cell.buffers != Buffers::Plain).then(|| format!(", {} buffers", cell.buffers)));
    text
}

/// What a cell has in common with its rivals at every size.
fn workload(cell: &Cell) -> String {
    let mut text = format!("{} {}", cell.collective, cell.dtype);
    text.extend(cell.op.map(|op| format!(" {op}")));
    text.extend(cell.root.map(|root| format!(", root {root}")));
    text += if cell.placement == Placement::In { ", in place" } else { ", out of place" };
    text.extend((cell.aggregate > 1).then(|| format!(", groups of {}", cell.aggregate)));
    text + &format!(", {}", cell.launch)
}
