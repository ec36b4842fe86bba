//! What `sweep` prints: the best choice for each size and what the cells came to, or the plan of a dry run.

mod beside;
mod ceiling;
pub mod dry_run;
mod winners;

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::{Verdict, print, print_json};
use crate::analysis::wording::hosts;
use crate::collective::names::counted;
use crate::collective::{Backend, Placement, size};
use crate::error::{Error, Result};
use crate::run::{Buffers, Cell, Engine, Row, RunWriter, Split, Status, StoredTopology};
use crate::sweep::Sweep;
use ceiling::Leaders;

pub struct Summary {
    /// What the figures were measured on, and so what they can say.
    setting: String,
    shared_gpu: bool,
    virtual_nodes: bool,
    counts: BTreeMap<Status, u64>,
    leaders: Leaders,
    first_skip: Option<String>,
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
            leaders: Leaders::default(),
            first_skip: None,
            topologies: topologies.clone(),
        }
    }

    /// Takes in a run's rows. The winners are not kept, but read again for printing.
    pub fn add(&mut self, run: &RunWriter) -> Result<()> {
        run.for_each_row(|row| {
            *self.counts.entry(row.status).or_default() += 1;
            if row.status == Status::Skipped {
                self.first_skip.get_or_insert(row.note);
            }
            Ok(())
        })?;
        winners::for_each_row(run, |row| self.leaders.add(row))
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

    pub fn print_tables(&self, run: &RunWriter) -> Result<()> {
        print(format_args!("{}.", self.setting))?;
        winners::print_tables(run)?;
        let shares =
            String::from_iter(self.leaders.shares(&self.topologies).iter().map(|share| format!("\n{share}")));
        let counts: Vec<String> =
            self.counts.iter().map(|(status, count)| format!("{count} {status}")).collect();
        print(format_args!(
            "{shares}\n{}: {}. The rows are in {}.",
            counted(self.cells(), "cell"),
            counts.join(", "),
            run.dir().join("results.csv").display()
        ))
    }

    pub fn print_json(&self, run: &RunWriter, suspects: Value, below_floor: Value) -> Result<()> {
        let counts: BTreeMap<&str, u64> = Status::ALL
            .iter()
            .map(|status| (status.name(), self.counts.get(status).copied().unwrap_or(0)))
            .collect();
        let rest = json!({
            "out": run.dir().to_string_lossy(), "shared_gpu": self.shared_gpu, "virtual_nodes": self.virtual_nodes,
            "cells": counts, "ceilings": self.leaders.shares(&self.topologies), "suspects": suspects,
        });
        print_json(&Document { below_floor, best: run, rest })
    }
}

#[derive(Serialize)]
struct Document<'a> {
    below_floor: Value,
    #[serde(serialize_with = "winners::serialize")]
    best: &'a RunWriter,
    #[serde(flatten)]
    rest: Value,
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
