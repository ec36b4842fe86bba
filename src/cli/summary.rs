//! What `sweep` prints: the best choice for each size and what the cells came to, or the plan of a dry run.

mod ceiling;
pub mod dry_run;
mod overlap;
mod winners;

use collbench_analysis::wording::hosts;
use collbench_core::collective::names::counted;
use collbench_core::collective::{Backend, Placement, size};
use collbench_core::{Error, Result};
use collbench_run::{Buffers, Cell, Engine, Row, Run, Split, Status, StoredTopology};
use serde_json::{Map, Value, json};

use super::{Verdict, print, print_json};
use crate::sweep::Sweep;
use winners::Winners;

pub struct Summary {
    /// What the figures were measured on, and so what they can say.
    setting: String,
    shared_gpu: bool,
    virtual_nodes: bool,
    topologies: Vec<StoredTopology>,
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
        match (plan.virtual_nodes, layout.colocation.is_one_host) {
            (true, true) => setting += &format!("; {nodes} virtual nodes on one machine"),
            (true, false) => setting += &format!("; {nodes} virtual nodes on {hosts} hosts"),
            (false, false) => setting += &format!("; {nodes} nodes"),
            (false, true) => {}
        }
        Self {
            setting,
            shared_gpu: plan.shared_gpu,
            virtual_nodes: plan.virtual_nodes,
            topologies: topologies.clone(),
        }
    }

    pub fn print_tables(&self, run: &Run) -> Result<()> {
        let winners = Winners::of(run);
        let shares = ceiling::shares(winners.rows(), &self.topologies);
        let shares = String::from_iter(shares.iter().map(|share| format!("\n{share}")));
        let counts =
            counts(run).filter(|(_, count)| *count > 0).map(|(status, count)| format!("{count} {status}"));
        print(format_args!(
            "{}.\n{}{shares}\n{}: {}. The rows are in {}.",
            self.setting,
            winners.tables(),
            counted(run.rows.len(), "cell"),
            Vec::from_iter(counts).join(", "),
            run.path().join("results.csv").display()
        ))
    }

    pub fn print_json(&self, run: &Run, suspects: Value, below_floor: Value) -> Result<()> {
        let winners = Winners::of(run);
        let cells = Map::from_iter(counts(run).map(|(status, count)| (status.to_string(), count.into())));
        print_json(&json!({
            "out": run.name(), "shared_gpu": self.shared_gpu, "virtual_nodes": self.virtual_nodes, "cells": cells,
            "best": winners.json(), "ceilings": ceiling::shares(winners.rows(), &self.topologies),
            "suspects": suspects, "below_floor": below_floor,
        }))
    }
}

fn counts(run: &Run) -> impl Iterator<Item = (Status, usize)> {
    Status::ALL.iter().map(|&status| (status, run.rows.iter().filter(|row| row.status == status).count()))
}

pub fn verdict(Run { rows, .. }: &Run) -> Result<Verdict> {
    if rows.iter().all(|row| row.status == Status::Skipped) {
        let cause = rows.first().map_or("", |row| &row.note);
        return Err(Error::Unsupported(format!("no cell could run: {cause}")));
    }
    Ok(if rows.iter().any(Row::is_fault) { Verdict::Fault } else { Verdict::Sound })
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
    let place = if row.cell.split == Split::None {
        String::new()
    } else {
        format!(" ({})", hosts(&row.location.nodes))
    };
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

/// What a cell has in common with its candidates at every size.
fn workload(cell: &Cell) -> String {
    let mut text = format!("{} {}", cell.collective, cell.dtype);
    text.extend(cell.op.map(|op| format!(" {op}")));
    text.extend(cell.root.map(|root| format!(", root {root}")));
    text += if cell.placement == Placement::In { ", in place" } else { ", out of place" };
    text.extend((cell.aggregate > 1).then(|| format!(", groups of {}", cell.aggregate)));
    text + &format!(", {}", cell.launch)
}
