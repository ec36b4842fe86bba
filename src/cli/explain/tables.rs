//! What `explain --format` prints.

use collbench_analysis::explain::Explanation;
use collbench_analysis::nodes::{Finding, hosts};
use collbench_analysis::sizes::is_aligned;
use collbench_analysis::verdict::{
    Assessment, Figures, HEADINGS, Standing, Status, Traffic, bandwidth_lines, suspect_name,
};
use collbench_core::collective::size;
use collbench_run::{Axis, Cell, Row, Run};
use serde_json::{Value, json};

use super::{fastest_cells, setting};
use crate::cli::formats::{Document, Outcome, Table};
use crate::cli::reference::Gate;

/// What `--json` and CSV tell of a cell besides its time.
pub struct CellRates {
    busbw_gb_s: Option<f64>,
    /// The figure for exactly this size.
    expected_gb_s: Option<f64>,
    unaligned: bool,
    pub traffic: Option<Traffic>,
}

impl CellRates {
    /// Gives them for any row of `run`.
    pub fn of<'a>(run: &'a Run, figures: &'a Figures) -> impl Fn(&Row) -> Self + 'a {
        let inventory = figures.inventory(run);
        move |row| {
            let (cell, machine) = (&row.cell, inventory.machine(&[row]));
            Self {
                busbw_gb_s: row.bus_bandwidth().map(|rate| rate / 1e9),
                expected_gb_s: figures.for_cell(&machine, cell).map(|it| it.busbw_gb_s),
                unaligned: !is_aligned(cell),
                traffic: Traffic::of(row, &machine),
            }
        }
    }

    pub fn add_to(&self, cell: &mut Value) {
        cell["busbw_gb_s"] = json!(self.busbw_gb_s);
        cell["unaligned"] = json!(self.unaligned);
        cell["traffic"] = json!(self.traffic);
    }
}

/// A line for each row of the run.
pub fn cells(run: &Run, figures: &Figures) -> Table {
    const RESULTS: [&str; 11] = [
        "hosts",
        "status",
        "time_us",
        "algbw_gb_s",
        "busbw_gb_s",
        "expected_gb_s",
        "unaligned",
        "link",
        "link_bytes",
        "link_gb_s",
        "note",
    ];
    let rates_of = CellRates::of(run, figures);
    let decimal = |value: Option<f64>| value.map_or(String::new(), |value| format!("{value:.3}"));
    let line = |row: &Row| {
        let CellRates { busbw_gb_s, expected_gb_s, unaligned, traffic } = rates_of(row);
        let results: [String; RESULTS.len()] = [
            hosts(run, row).join(" "),
            row.status.to_string(),
            decimal(row.timing.map(|timing| timing.median_us)),
            decimal(row.algorithm_bandwidth().map(|rate| rate / 1e9)),
            decimal(busbw_gb_s),
            decimal(expected_gb_s),
            u8::from(unaligned).to_string(),
            traffic.as_ref().map_or(String::new(), |it| it.link.to_string()),
            traffic.as_ref().map_or(String::new(), |it| it.bytes.to_string()),
            decimal(traffic.map(|it| it.gb_s)),
            row.note.clone(),
        ];
        (None, [&[row.cell.number.to_string()][..], &row.cell.axes(), &results].concat())
    };
    Table::new(
        "Cells",
        &[&["cell"][..], &Axis::ALL.map(Axis::name), &RESULTS].concat(),
        run.rows.iter().map(line),
    )
}

pub fn document(assessment: &Assessment, explanation: &Explanation, gate: Option<&Gate>) -> Document {
    let (failed, checkup) = (Some(Outcome::Failed), &explanation.nodes);
    let outcome = match assessment.status {
        Status::Healthy => Outcome::Passed,
        Status::Unhealthy => Outcome::Failed,
        Status::Unknown => Outcome::NotJudged,
    };
    let mut checks = vec![(Some(outcome), ["verdict".into(), assessment.headline.clone()])];
    let evidence = |it: &Finding| [vec![it.evidence.clone()], it.set_lines()].concat().join("; ");
    checks.extend(checkup.findings.iter().map(|it| (failed, [it.name.clone(), evidence(it)])));
    checks.extend(explanation.suspects.iter().map(|it| (failed, [suspect_name(it), it.evidence.clone()])));
    let cleared = checkup.headline().filter(|_| checkup.findings.is_empty() && checkup.has_judged_all());
    checks.extend(cleared.map(|headline| (Some(Outcome::Passed), ["nodes".into(), headline])));
    checks.extend(
        checkup.faulty_cells.iter().map(|it| (failed, [format!("cell {}", it.cell), it.to_string()])),
    );
    let open = checkup.not_judged.iter().zip(1..);
    checks.extend(
        open.map(|(it, number)| (Some(Outcome::NotJudged), [format!("not judged {number}"), it.clone()])),
    );
    checks.extend(gate.map(|gate| {
        let (outcome, finding) = match (&gate.below[..], &gate.waiver) {
            ([], None) => (Outcome::Passed, "It is met.".into()),
            ([], Some(waiver)) => (Outcome::NotJudged, format!("Nothing fails it, but it {waiver}.")),
            (below, _) => (Outcome::Failed, Vec::from_iter(below.iter().map(ToString::to_string)).join("; ")),
        };
        (Some(outcome), ["--min-busbw".into(), finding])
    }));

    let outcomes = assessment.bandwidth.iter().map(|it| match it.status {
        Standing::AsExpected => Some(Outcome::Passed),
        Standing::Low => failed,
        _ => Some(Outcome::NotJudged),
    });
    let pairs = checkup.slowest_pairs.iter().map(|it| (None, [it.hosts.join(" and "), it.evidence.clone()]));
    let mut tables = vec![
        (Table::new("Bandwidth", &HEADINGS, outcomes.zip(bandwidth_lines(&assessment.bandwidth))), 2),
        (Table::new("Checks", &["check", "finding"], checks), 1),
        (Table::new("The slowest pairs", &["pair", "speed"], pairs), 1),
    ];
    for (title, cells) in fastest_cells(explanation) {
        let lines = cells.iter().map(|it| (None, size_fields(it.row)));
        tables.push((Table::new(title, &SIZE_HEADINGS, lines), 1));
    }
    Document {
        command: "explain",
        headline: assessment.headline.clone(),
        tables,
        notes: assessment.notes.clone(),
    }
}

pub const SIZE_HEADINGS: [&str; 5] = ["size", "cell", "setting", "time (us)", "busbw (GB/s)"];

pub fn size_fields(row: &Row) -> [String; 5] {
    let Cell { bytes, number, .. } = row.cell;
    [
        size::format(bytes) + if is_aligned(&row.cell) { "" } else { " (unaligned)" },
        number.to_string(),
        setting(row),
        format!("{:.2}", row.timing.map_or(0.0, |timing| timing.median_us)),
        format!("{:.2}", row.bus_bandwidth().unwrap_or_default() / 1e9),
    ]
}
