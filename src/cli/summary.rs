//! What `sweep` prints: the best choice for each size and what the cells came to, or the plan of a dry run.

mod ceiling;
pub mod dry_run;
mod overlap;
mod winners;

use collbench_analysis::nodes::Checkup;
use collbench_analysis::nodes::floor::Floor;
use collbench_analysis::tune::files::shell_word;
use collbench_analysis::verdict::{Assessment, Figures, Standing};
use collbench_analysis::wording::hosts;
use collbench_core::collective::names::counted;
use collbench_core::collective::{Backend, size};
use collbench_core::{Error, Result};
use collbench_run::axes::Crossing;
use collbench_run::{Axis, Cell, Launch, REPORT_FILE, Role, Row, Run, Split, Status, StoredTopology};
use serde_json::{Map, Value, json};

use super::explain::nodes;
use super::{Verdict, print, print_json, reference};
use crate::sweep::{Layout, Plan};
use winners::Winners;

const NATIVE_ENGINE: &str = "Native engine";

pub struct Summary {
    /// What the figures were measured on, and so what they can say.
    setting: String,
    shared_gpu: bool,
    virtual_nodes: bool,
    topologies: Vec<StoredTopology>,
}

impl Summary {
    pub fn new(plan: &Plan, layout: &Layout, topologies: &[StoredTopology]) -> Self {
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
        if plan.shared_gpu && plan.request.grid.launch.contains(&Launch::Eager) {
            setting += ".\nEager launches there add microseconds that vary between runs, and --launch graph avoids that";
        }
        Self {
            setting,
            shared_gpu: plan.shared_gpu,
            virtual_nodes: plan.virtual_nodes,
            topologies: topologies.into(),
        }
    }

    /// Prints the best choices, the bandwidths that have a figure or a ceiling, what stands out among the groups, and what to do next.
    pub fn print(&self, run: &Run, floors: &[Floor], figures: &Figures, as_json: bool) -> Result<Verdict> {
        let (checkup, below) = (Checkup::of(run), reference::Gate::of(floors, run, figures).below);
        let assessment = Assessment::of(run, &checkup, &[], figures);
        if as_json {
            self.print_json(run, json!(checkup.findings), json!(below), json!(assessment.reference()))?;
        } else {
            self.print_tables(run)?;
            let has_figures = assessment
                .bandwidth
                .iter()
                .any(|it| it.status != Standing::NoFigure || it.ceiling_gb_s.is_some());
            let bandwidth = has_figures.then(|| reference::text(&assessment.bandwidth, &assessment.notes));
            for part in bandwidth.into_iter().chain(nodes::suspects(&checkup)).chain(next_steps(run)) {
                print(format_args!("\n{}", part.trim_end()))?;
            }
        }
        let by_floors = nodes::enforce(&below);
        verdict(run).map(|verdict| if verdict == Verdict::Sound { by_floors } else { verdict })
    }

    fn print_tables(&self, run: &Run) -> Result<()> {
        let winners = Winners::of(run);
        let shares = ceiling::shares(winners.rows(), &self.topologies);
        let shares = String::from_iter(shares.iter().map(|share| format!("\n{share}")));
        let counts =
            counts(run).filter(|(_, count)| *count > 0).map(|(status, count)| format!("{count} {status}"));
        let counts =
            if run.rows.is_empty() { "none finished".into() } else { Vec::from_iter(counts).join(", ") };
        print(format_args!(
            "{}.\n{}{shares}\n{}: {counts}. The rows are in {}.",
            self.setting,
            winners.tables(),
            counted(run.rows.len(), "cell"),
            run.path().join("results.csv").display()
        ))
    }

    fn print_json(&self, run: &Run, suspects: Value, below_floor: Value, reference: Value) -> Result<()> {
        let winners = Winners::of(run);
        let cells = Map::from_iter(counts(run).map(|(status, count)| (status.to_string(), count.into())));
        print_json(&json!({
            "out": run.name(), "shared_gpu": self.shared_gpu, "virtual_nodes": self.virtual_nodes, "cells": cells,
            "best": winners.json(), "ceilings": ceiling::shares(winners.rows(), &self.topologies),
            "suspects": suspects, "below_floor": below_floor, "reference": reference,
        }))
    }
}

fn counts(run: &Run) -> impl Iterator<Item = (Status, usize)> {
    Status::ALL.iter().map(|&status| (status, run.rows.iter().filter(|row| row.status == status).count()))
}

/// `None` if no cell ran.
fn next_steps(run: &Run) -> Option<String> {
    run.rows.iter().find(|row| row.status != Status::Skipped)?;
    let folder = shell_word(&run.name());
    let mut text =
        format!("Report: {}\nNext:   collbench explain {folder}", run.path().join(REPORT_FILE).display());
    // `tune` sets swept variables against the site's own, so it needs rows with those.
    let is_choice =
        |row: &Row| row.status == Status::Ok && row.cell.channels.is_some() && row.cell.env.is_baseline();
    text.extend(run.rows.iter().any(is_choice).then(|| format!("\n        collbench tune {folder}")));
    Some(text)
}

fn verdict(Run { rows, .. }: &Run) -> Result<Verdict> {
    if rows.iter().all(|row| row.status == Status::Skipped) {
        let cause = rows.first().map_or("", |row| &row.note);
        return Err(Error::Unsupported(format!("no cell could run: {cause}")));
    }
    Ok(if rows.iter().any(Row::is_fault) { Verdict::Fault } else { Verdict::Sound })
}

/// A cell in a line.
pub fn describe(cell: &Cell) -> String {
    let runner = Some(runner(cell)).filter(|runner| runner != NATIVE_ENGINE);
    let runner = runner.map_or(String::new(), |runner| runner + ": ");
    let (size, protocol) = (size::format(cell.bytes), cell.value(Axis::Protocol));
    let channels = counted(cell.value(Axis::Channels), "channel");
    let setting = phrases(cell, |axis| axis.role() == Role::Setting && axis > Axis::Channels);
    let group = match cell.split {
        Split::None => String::new(),
        split => format!(", split {split}, group {}", cell.group),
    };
    format!("{runner}{}, {size}, {} {protocol}, {channels}{setting}{group}", workload(cell), cell.algorithm)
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

/// The heading of the table that a row competes for. A run that was resumed on fewer nodes has `several_shapes`.
fn title(Row { cell, .. }: &Row, several_shapes: bool) -> String {
    let title = format!("{}: {}", runner(cell), workload(cell));
    let (ranks, nodes) = (counted(cell.ranks as usize, "rank"), counted(cell.nodes as usize, "node"));
    match cell.split {
        Split::None if several_shapes => format!("{title}; {ranks} on {nodes}"),
        Split::None => title,
        split => format!("{title}; split {split}, groups of {ranks} on {nodes}"),
    }
}

/// A cell's engine, with its version and what else sets it up, such as the kind of buffer. Each has its own best choice.
fn runner(cell: &Cell) -> String {
    let engine = cell.nccl_version.as_ref().map_or(NATIVE_ENGINE.into(), |version| format!("NCCL {version}"));
    let sets_it_up =
        |axis: Axis| axis.role() != Role::Setting && matches!(axis.crossing(), Crossing::Candidates(_));
    engine + &phrases(cell, |axis| axis != Axis::Engine && sets_it_up(axis))
}

/// What a cell has in common with its candidates at every size.
fn workload(cell: &Cell) -> String {
    const NAMED_APART: [Axis; 4] = [Axis::Collective, Axis::Dtype, Axis::Op, Axis::Bytes];
    let op = cell.op.map_or(String::new(), |op| format!(" {op}"));
    let rest =
        phrases(cell, |axis| matches!(axis.crossing(), Crossing::Turns(_)) && !NAMED_APART.contains(&axis));
    format!("{} {}{op}{rest}", cell.collective, cell.dtype)
}

/// Those of the chosen axes that are worth saying, each after a comma.
fn phrases(cell: &Cell, is_chosen: impl Fn(Axis) -> bool) -> String {
    let axes = Axis::by_crossing().filter(|&axis| is_chosen(axis) && !cell.goes_without_saying(axis));
    axes.filter_map(|axis| axis.words(&cell.value(axis))).flat_map(|words| [", ".into(), words]).collect()
}
