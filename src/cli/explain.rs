//! `collbench explain`: prints a run's suspects, and where its cells' time went.

pub mod nodes;

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::path::PathBuf;

use collbench_analysis::explain::{
    Breakdown, CellExplanation, Explanation, Part, Suspect, duration, explain,
};
use collbench_analysis::nodes::floor::{self, Floor};
use collbench_analysis::wording::phrase;
use collbench_core::collective::size;
use collbench_core::{Error, Result};
use collbench_run::{Axis, Cell, Role, Row, slowest};
use serde_json::json;

use super::summary::describe;
use super::{Verdict, columns, open_run, print};

pub const EXAMPLES: &str = "Examples:
  collbench sweep --sizes 64K..1M:x4 --algorithms ring --slow-rank 2 --out results/slow
  collbench explain results/slow
  collbench explain results/slow --cell 7
  collbench explain results/accept --bad-hosts";

/// A cell's page lists this many of the ranks and links on its path.
const LISTED_STAYS: usize = 5;

#[derive(clap::Args)]
pub struct ExplainFlags {
    /// A run folder. A results.csv or an nccl-tests log has no steps, and shows far less
    run: PathBuf,
    /// Follow the critical path of this cell of results.csv
    #[arg(long, value_name = "N")]
    cell: Option<u32>,
    /// Print only the hosts of bad nodes and NICs, as `sbatch --exclude` takes them. Exit with 1 if some nodes could not be judged
    #[arg(long, conflicts_with = "cell")]
    bad_hosts: bool,
    /// Exit with 1 if a result is wrong, failed or missing, or a group's best bus bandwidth is below this many GB/s: 40, or by split, as in node=400,pairs=40
    #[arg(long, value_name = "GB/S", value_delimiter = ',')]
    min_busbw: Vec<Floor>,
}

pub fn run(flags: ExplainFlags, as_json: bool) -> Result<Verdict> {
    let run = open_run(&flags.run)?;
    Floor::check_for(&flags.min_busbw, &run)?;
    let (below, mut verdict) = (floor::judge(&flags.min_busbw, &run), Verdict::Sound);
    if flags.bad_hosts {
        verdict = nodes::print_bad_hosts(&run, as_json)?;
    } else if as_json {
        let document = explain(&run, flags.cell)?.to_json();
        let mut document = document.map_err(|cause| Error::failed("writing JSON", cause))?;
        document["below_floor"] = json!(below);
        print(format_args!("{document:#}"))?;
    } else {
        print(text(&explain(&run, flags.cell)?, flags.cell.is_some()).trim_end())?;
    }
    Ok(if nodes::enforce(&below) == Verdict::Sound { verdict } else { Verdict::Fault })
}

fn text(explanation: &Explanation, is_one_cell: bool) -> String {
    let mut sections =
        if is_one_cell { explanation.cells.iter().map(cell_page).collect() } else { overview(explanation) };
    sections.extend(nodes::faulty_cells(&explanation.nodes));
    sections.extend(nodes::suspects(&explanation.nodes));
    sections.extend(suspects(explanation));
    sections.push(explanation.caveats.iter().map(|caveat| format!("Note: {caveat}\n")).collect());
    sections.join("\n")
}

fn suspects(explanation: &Explanation) -> Option<String> {
    let heading = match (explanation.judged_operations, explanation.suspects.len()) {
        (0, _) => return None,
        (operations, 0) => {
            format!("No rank or link stands out in the run's {operations} stored operations.\n")
        }
        (operations, _) => format!("Suspects in the run's {operations} stored operations, worst first:\n"),
    };
    let end = |rank: u32, host: &Option<String>, device: &Option<String>| match host
        .as_ref()
        .zip(device.as_ref())
    {
        Some((host, device)) => format!("rank {rank} on {host} ({device})"),
        None => format!("rank {rank}"),
    };
    let entry = |(suspect, place): (&Suspect, u32)| {
        let mut name = end(suspect.rank, &suspect.host, &suspect.device);
        if let Some(peer) = suspect.peer {
            name = format!("the link from {name} to {}", end(peer, &suspect.peer_host, &suspect.peer_device));
        }
        format!("  {place}. {name}\n     {}\n", suspect.evidence)
    };
    Some(heading + &String::from_iter(explanation.suspects.iter().zip(1..).map(entry)))
}

fn cell_page(explained: &CellExplanation) -> String {
    let mut text =
        format!("Cell {}: {}\n{}\n", explained.cell, describe(&explained.row.cell), explained.limit);
    let Some(breakdown) = &explained.critical_path else { return text };
    let line = |name: &str, time_ns| {
        [name.to_owned(), duration(time_ns), format!("{:.1}%", breakdown.percent(time_ns))]
    };
    let parts =
        shown_parts([breakdown]).into_iter().map(|part| line(part.title(), breakdown.parts_ns[&part]));
    let parts: Vec<_> = parts.chain([line("traced operation", breakdown.length_ns)]).collect();
    let _ = write!(text, "\n{}", columns(&parts));
    let _ = writeln!(text, "Untraced and back to back, it takes {}.", duration(breakdown.untraced_ns));
    if breakdown.clock_error_ns > 0 {
        let _ = writeln!(
            text,
            "The clocks of hosts and GPUs agree to within {}.",
            duration(breakdown.clock_error_ns)
        );
    }
    if breakdown.steps_missing > 0 {
        let _ = writeln!(
            text,
            "The path is that of the stored steps. {} more were not stored.",
            breakdown.steps_missing
        );
    }
    if !breakdown.parts_ns.contains_key(&Part::Unseen) {
        let stays = breakdown.stays.iter().take(LISTED_STAYS).map(|stay| line(&stay.name(), stay.length_ns));
        let _ = write!(text, "\nThe path stays longest on:\n{}", columns(&Vec::from_iter(stays)));
    }
    text
}

/// A table for each workload, with the fastest cell of each size.
fn overview(explanation: &Explanation) -> Vec<String> {
    let mut tables: Vec<(String, Vec<&CellExplanation>)> = Vec::new();
    let mut places = HashMap::new();
    let timed = || explanation.cells.iter().filter(|explained| explained.time_us.is_some());
    let shown: HashSet<u32> =
        slowest(timed().map(|explained| explained.row)).iter().map(|row| row.cell.number).collect();
    for explained in timed().filter(|explained| shown.contains(&explained.cell)) {
        let cell = &explained.row.cell;
        let title = workload(cell);
        let table = tables.iter().rposition(|(other, _)| *other == title).unwrap_or_else(|| {
            tables.push((title, Vec::new()));
            tables.len() - 1
        });
        let cells = &mut tables[table].1;
        let at = *places.entry((table, cell.bytes)).or_insert_with(|| {
            cells.push(explained);
            cells.len() - 1
        });
        if explained.time_us < cells[at].time_us {
            cells[at] = explained;
        }
    }
    tables.iter_mut().for_each(|(_, cells)| cells.sort_by_key(|explained| explained.row.cell.bytes));
    let ending = if tables.is_empty() {
        "No cell was timed.\n"
    } else {
        "Each size shows its fastest cell. For more on any cell, add --cell N.\n"
    };
    let tables = tables.iter().map(|(title, cells)| format!("{title}\n{}", table(cells)));
    tables.chain([ending.to_owned()]).collect()
}

/// What a cell has in common with its candidates at every size.
fn workload(cell: &Cell) -> String {
    let is_told = |(axis, value): &(Axis, String)| {
        let is_usual = value == axis.usual() && (*axis == Axis::Nodes || cell.goes_without_saying(*axis));
        !is_usual && !matches!(axis.role(), Role::Setting | Role::Size)
    };
    phrase(Axis::ALL.into_iter().zip(cell.axes_of_slowest()).filter(is_told))
}

fn table(cells: &[&CellExplanation]) -> String {
    let parts = shown_parts(cells.iter().filter_map(|explained| explained.critical_path.as_ref()));
    let has_paths = cells.iter().any(|explained| explained.critical_path.is_some());
    let last_heading = if has_paths { headings(&parts) } else { String::new() };
    let mut lines = vec![(["size", "cell", "setting", "time (us)"].map(String::from), last_heading)];
    for explained in cells {
        let Cell { bytes, number, .. } = explained.row.cell;
        let time = format!("{:.2}", explained.time_us.unwrap_or_default());
        let rest = explained
            .critical_path
            .as_ref()
            .map_or_else(|| explained.limit.clone(), |breakdown| shares(breakdown, &parts));
        lines.push(([size::format(bytes), number.to_string(), setting(explained.row), time], rest));
    }
    let (fields, rests): (Vec<_>, Vec<_>) = lines.into_iter().unzip();
    let line = |(fields, rest): (&str, String)| format!("{fields}  {rest}").trim_end().to_owned() + "\n";
    columns(&fields).lines().zip(rests).map(line).collect()
}

fn headings(parts: &[Part]) -> String {
    parts.iter().map(|part| format!("{part}  ")).collect::<String>() + "limited by"
}

fn shares(breakdown: &Breakdown, parts: &[Part]) -> String {
    let share = |part: &Part| {
        format!("{:>1$.0}%  ", breakdown.percent(breakdown.parts_ns[part]), part.name().len() - 1)
    };
    parts.iter().map(share).collect::<String>() + breakdown.limited_by.title()
}

/// The parts that these paths can have. A part that cannot be seen is not shown as 0.
fn shown_parts<'a>(breakdowns: impl IntoIterator<Item = &'a Breakdown> + Clone) -> Vec<Part> {
    let has = |part| {
        breakdowns
            .clone()
            .into_iter()
            .any(|breakdown| breakdown.parts_ns.get(&part).is_some_and(|&ns| ns > 0))
    };
    let is_known =
        |part| breakdowns.clone().into_iter().any(|breakdown| breakdown.parts_ns.contains_key(&part));
    Part::ALL
        .iter()
        .copied()
        .filter(|&part| if part == Part::LaneWait { has(part) } else { is_known(part) })
        .collect()
}

/// What ran, or else what was asked for.
fn setting(row: &Row) -> String {
    let (cell, used) = (&row.cell, &row.used);
    let mut text = used.algorithm.as_ref().unwrap_or(&cell.algorithm).to_string();
    text.extend(used.protocol.or(cell.protocol).map(|protocol| format!(" {protocol}")));
    text.extend(used.channels.or(cell.channels).map(|channels| format!(" x{channels}")));
    text
}
