//! `collbench explain`: prints a run's verdict and suspects, and where its cells' time went.

pub mod nodes;
mod tables;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt::Write;
use std::path::PathBuf;

use collbench_analysis::explain::{
    Breakdown, CellExplanation, Explanation, Part, Suspect, duration, explain,
};
use collbench_analysis::nodes::floor::Floor;
use collbench_analysis::sizes::{SizeRange, is_aligned};
use collbench_analysis::verdict::{Assessment, Figures};
use collbench_analysis::wording::{listed, phrase};
use collbench_core::{Error, Result};
use collbench_run::{Axis, Cell, Role, Row, Run, Split, slowest};
use serde_json::{Value, json};

use super::formats::{Format, FormatFlags};
use super::reference::{self, Gate, ReferenceFlags};
use super::summary::describe;
use super::{Verdict, columns, print, warn_of};
use tables::{CellRates, SIZE_HEADINGS, size_fields};

pub const EXAMPLES: &str = "Examples:
  collbench explain logs/
  collbench explain logs/ --min-busbw expected --format junit > health.xml
  collbench sweep --sizes 64K..1M:x4 --algorithms ring --slow-rank 2 --out results/slow
  collbench explain results/slow
  collbench explain results/slow --cell 7
  collbench explain results/accept --bad-hosts";

const UNALIGNED: &str =
    "At an unaligned size, a rank's block is no multiple of 16 bytes. That alone can make it far slower.\n";

const SIZES_ON_REQUEST: &str = "For the slowest group's time at each size, add `--sizes 0..`.\n";

/// A cell's page lists this many of the ranks and links on its path.
const LISTED_STAYS: usize = 5;

#[derive(clap::Args)]
pub struct ExplainFlags {
    /// A run folder, a results.csv, an nccl-tests log or a folder of logs
    run: PathBuf,
    /// Follow the critical path of this cell of results.csv
    #[arg(long, value_name = "N", conflicts_with_all = ["format", "sizes"])]
    cell: Option<u32>,
    /// Print only the hosts of bad nodes and NICs, as `sbatch --exclude` takes them. Exit with 1 if some nodes could not be judged
    #[arg(long, conflicts_with_all = ["cell", "format"])]
    bad_hosts: bool,
    /// Exit with 1 if a result is wrong, failed or missing, or a group's best bus bandwidth is below this many GB/s: 40; by split, as in node=400,pairs=40; at one size, as in 40@1G; or expected, or expected-if-known
    #[arg(long, value_name = "GB/S", value_delimiter = ',')]
    min_busbw: Vec<Floor>,
    #[command(flatten)]
    reference: ReferenceFlags,
    #[command(flatten)]
    output: FormatFlags,
}

pub fn run(flags: ExplainFlags, as_json: bool) -> Result<Verdict> {
    let format = flags.output.format(as_json)?;
    let (mut run, figures) = (Run::open(&flags.run)?, flags.reference.read()?);
    // Text lists what is missing under its verdict.
    warn_of(&run, if format.is_none() && !as_json { &run.missing } else { &[] });
    Floor::check_for(&flags.min_busbw, &run)?;
    if let Some(sizes) = flags.output.sizes {
        limit(&mut run, sizes)?;
    }
    let (gate, mut verdict) = (Gate::of(&flags.min_busbw, &run, &figures), Verdict::Sound);
    if flags.bad_hosts {
        verdict = nodes::print_bad_hosts(&run, &figures, as_json)?;
    } else if format == Some(Format::Csv) {
        tables::cells(&run, &figures).print_csv()?;
    } else {
        let explanation = explain(&run, flags.cell)?;
        let assessment =
            Assessment::of(&run, &explanation.nodes, &explanation.suspects, &figures).under_gate(&gate.below);
        let document =
            || tables::document(&assessment, &explanation, (!flags.min_busbw.is_empty()).then_some(&gate));
        match format {
            Some(Format::Junit) => document().print_junit()?,
            Some(_) => document().print_markdown()?,
            None if as_json => {
                let mut document = json_document(&explanation, &assessment, &run, &figures)?;
                document["below_floor"] = json!(gate.below);
                print(format_args!("{document:#}"))?;
            }
            None if flags.cell.is_some() => print(cell_text(&explanation, &run, &figures).trim_end())?,
            None => {
                let lists_sizes = flags.output.sizes.is_some() || !only_compares_groups(&explanation);
                print(text(&explanation, &assessment, lists_sizes).trim_end())?;
            }
        }
    }
    Ok(if nodes::enforce(&gate.below) == Verdict::Sound { verdict } else { Verdict::Fault })
}

/// Keeps the rows of these sizes. A fault counts at any size, since a test that dies early never reaches the others.
fn limit(run: &mut Run, sizes: SizeRange) -> Result<()> {
    if !run.rows.iter().any(|row| sizes.contains(&row.cell)) {
        return Err(sizes.refusal(run.name()));
    }
    let (kept, rest): (Vec<_>, Vec<_>) = std::mem::take(&mut run.rows)
        .into_iter()
        .partition(|row| sizes.contains(&row.cell) || row.is_fault());
    // Otherwise a group that ran only other sizes would vanish, and pass.
    let group = |row: &Row| (row.cell.collective, row.cell.split, row.location.nodes.clone());
    let present = HashSet::<_>::from_iter(kept.iter().map(group));
    let absent = BTreeSet::from_iter(rest.iter().map(group).filter(|it| !present.contains(it)));
    run.missing.extend(absent.into_iter().map(|(collective, _, nodes)| {
        let place = if nodes.is_empty() { String::new() } else { format!(" on {}", listed(&nodes)) };
        format!("{collective}{place} ran no size that is {sizes}")
    }));
    run.absent_sizes.retain(|absent| sizes.overlaps(&absent.bytes));
    run.rows = kept;
    Ok(())
}

fn json_document(
    explanation: &Explanation,
    assessment: &Assessment,
    run: &Run,
    figures: &Figures,
) -> Result<Value> {
    let mut document = explanation.to_json().map_err(|cause| Error::failed("writing JSON", cause))?;
    document["verdict"] = json!(assessment);
    document["reference"] = json!(assessment.reference());
    let rates_of = CellRates::of(run, figures);
    for (cell, explained) in document["cells"].as_array_mut().into_iter().flatten().zip(&explanation.cells) {
        rates_of(explained.row).add_to(cell);
    }
    Ok(document)
}

/// The answer of such a run is its verdict, which a table for each of its tests would push off the screen.
fn only_compares_groups(explanation: &Explanation) -> bool {
    let is_split = explanation.cells.iter().all(|explained| explained.row.cell.split != Split::None);
    is_split && explanation.operations == 0 && explanation.nodes.has_evidence()
}

fn text(explanation: &Explanation, assessment: &Assessment, lists_sizes: bool) -> String {
    let verdict =
        [format!("{}\n", assessment.headline), reference::text(&assessment.bandwidth, &assessment.notes)];
    let sizes = if lists_sizes { overview(explanation) } else { vec![SIZES_ON_REQUEST.into()] };
    let mut sections = [verdict.into(), findings(explanation), sizes, vec![notes(explanation)]].concat();
    sections.retain(|section| !section.is_empty());
    sections.join("\n")
}

fn cell_text(explanation: &Explanation, run: &Run, figures: &Figures) -> String {
    let rates_of = CellRates::of(run, figures);
    let pages = explanation.cells.iter().map(|explained| cell_page(explained, &rates_of(explained.row), run));
    [pages.collect(), findings(explanation), vec![notes(explanation)]].concat().join("\n")
}

fn findings(explanation: &Explanation) -> Vec<String> {
    let checkup = &explanation.nodes;
    [nodes::suspects(checkup), nodes::faulty_cells(checkup), suspects(explanation)]
        .into_iter()
        .flatten()
        .collect()
}

fn notes(explanation: &Explanation) -> String {
    explanation.caveats.iter().map(|caveat| format!("Note: {caveat}\n")).collect()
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

fn cell_page(explained: &CellExplanation, rates: &CellRates, run: &Run) -> String {
    let mut text =
        format!("Cell {}: {}\n{}\n", explained.cell, describe(&explained.row.cell), explained.limit);
    if let Some(rate) = explained.row.bus_bandwidth() {
        let traffic = rates.traffic.as_ref().map_or(String::new(), |traffic| format!("; {traffic}"));
        let _ = writeln!(text, "Its bus bandwidth is {:.2} GB/s{traffic}.", rate / 1e9);
    }
    text.extend((!is_aligned(&explained.row.cell)).then_some(UNALIGNED));
    let Some(breakdown) = &explained.critical_path else { return text };
    let line = |name: &str, time_ns| {
        [name.to_owned(), duration(time_ns), format!("{:.1}%", breakdown.percent(time_ns))]
    };
    let parts =
        shown_parts([breakdown]).into_iter().map(|part| line(part.title(), breakdown.parts_ns[&part]));
    let parts: Vec<_> = parts.chain([line("traced operation", breakdown.length_ns)]).collect();
    let _ = write!(text, "\n{}", columns(&parts));
    if !run.is_recording() {
        let _ = writeln!(text, "Untraced and back to back, it takes {}.", duration(breakdown.untraced_ns));
    }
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

/// For each workload, its title and the fastest cell of each size.
fn fastest_cells<'a>(explanation: &'a Explanation) -> Vec<(String, Vec<&'a CellExplanation<'a>>)> {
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
    tables.sort_by_key(|(_, cells)| {
        let Cell { split, engine, collective, placement, .. } = cells[0].row.cell;
        (split, engine, collective, placement)
    });
    tables
}

fn overview(explanation: &Explanation) -> Vec<String> {
    let tables = fastest_cells(explanation);
    let has_unaligned = tables.iter().flat_map(|(_, cells)| cells).any(|it| !is_aligned(&it.row.cell));
    let ending = if tables.is_empty() {
        "No cell was timed.\n"
    } else {
        "Each size shows its fastest cell. For more on any cell, add --cell N.\n"
    };
    let tables = tables.iter().map(|(title, cells)| format!("{title}\n{}", table(cells)));
    tables.chain([format!("{ending}{}", if has_unaligned { UNALIGNED } else { "" })]).collect()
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
    let mut lines = vec![(SIZE_HEADINGS.map(String::from), last_heading)];
    for explained in cells {
        let rest = explained
            .critical_path
            .as_ref()
            .map_or_else(|| explained.limit.clone(), |breakdown| shares(breakdown, &parts));
        lines.push((size_fields(explained.row), rest));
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
