//! `collbench explain`: prints a run's suspects, and where its cells' time went.

pub mod nodes;

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::path::PathBuf;

use collbench_analysis::explain::{Account, Explanation, Part, Split, Suspect, duration, explain};
use collbench_analysis::nodes::floor::{self, Floor};
use collbench_analysis::wording::phrase;
use collbench_core::collective::size;
use collbench_core::{Error, Result};
use collbench_run::{Cell, Row, slowest};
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

fn cell_page(account: &Account) -> String {
    let mut text = format!("Cell {}: {}\n{}\n", account.cell, describe(&account.row.cell), account.limit);
    let Some(split) = &account.critical_path else { return text };
    let line =
        |name: &str, time_ns| [name.to_owned(), duration(time_ns), format!("{:.1}%", split.percent(time_ns))];
    let parts = shown_parts([split]).into_iter().map(|part| line(part.title(), split.parts_ns[&part]));
    let parts: Vec<_> = parts.chain([line("traced operation", split.length_ns)]).collect();
    let _ = write!(text, "\n{}", columns(&parts));
    let _ = writeln!(text, "Untraced and back to back, it takes {}.", duration(split.untraced_ns));
    if split.clock_error_ns > 0 {
        let _ = writeln!(
            text,
            "The clocks of hosts and GPUs agree to within {}.",
            duration(split.clock_error_ns)
        );
    }
    if split.steps_missing > 0 {
        let _ = writeln!(
            text,
            "The path is that of the stored steps. {} more were not stored.",
            split.steps_missing
        );
    }
    if !split.parts_ns.contains_key(&Part::Unseen) {
        let stays = split.stays.iter().take(LISTED_STAYS).map(|stay| line(&stay.name(), stay.length_ns));
        let _ = write!(text, "\nThe path stays longest on:\n{}", columns(&Vec::from_iter(stays)));
    }
    text
}

/// A table for each workload, with the fastest cell of each size.
fn overview(explanation: &Explanation) -> Vec<String> {
    let mut tables: Vec<(String, Vec<&Account>)> = Vec::new();
    let mut places = HashMap::new();
    let timed = || explanation.cells.iter().filter(|account| account.time_us.is_some());
    let shown: HashSet<u32> =
        slowest(timed().map(|account| account.row)).iter().map(|row| row.cell.number).collect();
    for account in timed().filter(|account| shown.contains(&account.cell)) {
        let cell = &account.row.cell;
        let title = workload(cell);
        let table = tables.iter().rposition(|(other, _)| *other == title).unwrap_or_else(|| {
            tables.push((title, Vec::new()));
            tables.len() - 1
        });
        let accounts = &mut tables[table].1;
        let at = *places.entry((table, cell.bytes)).or_insert_with(|| {
            accounts.push(account);
            accounts.len() - 1
        });
        if account.time_us < accounts[at].time_us {
            accounts[at] = account;
        }
    }
    tables.iter_mut().for_each(|(_, accounts)| accounts.sort_by_key(|account| account.row.cell.bytes));
    let ending = if tables.is_empty() {
        "No cell was timed.\n"
    } else {
        "Each size shows its fastest cell. For more on any cell, add --cell N.\n"
    };
    let tables = tables.iter().map(|(title, accounts)| format!("{title}\n{}", table(accounts)));
    tables.chain([ending.to_owned()]).collect()
}

/// What a cell has in common with its candidates at every size.
fn workload(cell: &Cell) -> String {
    const VARIED: [&str; 5] = ["algorithm", "protocol", "channels", "threads", "bytes"];
    const USUAL: [(&str, &str); 4] =
        [("aggregate", "1"), ("nodes", "1"), ("buffers", "plain"), ("group", "0")];
    let values = cell.axes_of_slowest();
    let axes = Cell::AXES.into_iter().zip(values.iter().map(String::as_str));
    phrase(axes.filter(|axis| !VARIED.contains(&axis.0) && !USUAL.contains(axis)))
}

fn table(accounts: &[&Account]) -> String {
    let parts = shown_parts(accounts.iter().filter_map(|account| account.critical_path.as_ref()));
    let has_paths = accounts.iter().any(|account| account.critical_path.is_some());
    let last_heading = if has_paths { headings(&parts) } else { String::new() };
    let mut lines = vec![(["size", "cell", "setting", "time (us)"].map(String::from), last_heading)];
    for account in accounts {
        let Cell { bytes, number, .. } = account.row.cell;
        let time = format!("{:.2}", account.time_us.unwrap_or_default());
        let rest = account
            .critical_path
            .as_ref()
            .map_or_else(|| account.limit.clone(), |split| shares(split, &parts));
        lines.push(([size::format(bytes), number.to_string(), setting(account.row), time], rest));
    }
    let (fields, rests): (Vec<_>, Vec<_>) = lines.into_iter().unzip();
    let line = |(fields, rest): (&str, String)| format!("{fields}  {rest}").trim_end().to_owned() + "\n";
    columns(&fields).lines().zip(rests).map(line).collect()
}

fn headings(parts: &[Part]) -> String {
    parts.iter().map(|part| format!("{part}  ")).collect::<String>() + "limited by"
}

fn shares(split: &Split, parts: &[Part]) -> String {
    let share =
        |part: &Part| format!("{:>1$.0}%  ", split.percent(split.parts_ns[part]), part.name().len() - 1);
    parts.iter().map(share).collect::<String>() + split.limited_by.title()
}

/// The parts that these paths can have. A part that cannot be seen is not shown as 0.
fn shown_parts<'a>(splits: impl IntoIterator<Item = &'a Split> + Clone) -> Vec<Part> {
    let has =
        |part| splits.clone().into_iter().any(|split| split.parts_ns.get(&part).is_some_and(|&ns| ns > 0));
    let is_known = |part| splits.clone().into_iter().any(|split| split.parts_ns.contains_key(&part));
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
