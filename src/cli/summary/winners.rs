//! The best choice for each size.

use std::fmt::Write;

use collbench_analysis::wording::hosts;
use collbench_core::collective::{Protocol, size};
use collbench_run::{Axis, Cell, Role, Row, Run, Split, Timing, slowest};
use serde_json::{Value, json};

use super::{overlap, title};
use crate::cli::columns;

pub struct Winners<'a> {
    winners: Vec<Winner<'a>>,
    overlap: Vec<overlap::Line>,
    several_shapes: bool,
}

/// The fastest cell of a group of candidates.
struct Winner<'a> {
    row: &'a Row,
    timing: Timing,
    /// How many other settings have an interval that overlaps its own.
    ties: usize,
    /// The time of the engine's own choice.
    auto_us: Option<f64>,
    /// That time over its own, or 1 if the run cannot tell the two apart.
    gain: Option<f64>,
}

impl<'a> Winners<'a> {
    /// Of a split's groups, the slowest competes.
    pub fn of(run: &'a Run) -> Self {
        let rows = slowest(&run.rows);
        let contest = |row: &Row| row.cell.only(|axis| axis.role() != Role::Setting && axis != Axis::Group);
        let sizes = || rows.chunk_by(|a, b| contest(a) == contest(b));
        let unsplit = || rows.iter().filter(|row| row.cell.split == Split::None).map(|row| row.cell.ranks);
        let several_shapes = unsplit().min() != unsplit().max();
        Self {
            winners: sizes().filter_map(Winner::of).collect(),
            overlap: sizes().flat_map(|candidates| overlap::lines(candidates, several_shapes)).collect(),
            several_shapes,
        }
    }

    pub fn rows(&self) -> impl Iterator<Item = &Row> + Clone {
        self.winners.iter().map(|winner| winner.row)
    }

    pub fn json(&self) -> Value {
        self.winners.iter().map(Winner::json).collect()
    }

    pub fn tables(&self) -> String {
        let mut sections: Vec<(String, Vec<&Winner>)> = Vec::new();
        for winner in &self.winners {
            let title = title(winner.row, self.several_shapes);
            match sections.iter_mut().rfind(|(other, _)| *other == title) {
                Some((_, winners)) => winners.push(winner),
                None => sections.push((title, vec![winner])),
            }
        }
        let mut text = String::new();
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
        text + &overlap::tables(&self.overlap)
    }
}

impl<'a> Winner<'a> {
    /// `None` if no candidate has a time.
    fn of(candidates: &[&'a Row]) -> Option<Self> {
        let timed = || candidates.iter().filter_map(|&row| Some((row, row.timing?)));
        let (best, timing) = timed().min_by(|(_, a), (_, b)| a.median_us.total_cmp(&b.median_us))?;
        let mut tied: Vec<_> = timed()
            .filter(|(row, other)| row.used != best.used && other.low_us <= timing.high_us)
            .map(|(row, _)| format!("{:?}", row.used))
            .collect();
        tied.sort();
        tied.dedup();
        let is_auto = |cell: &Cell| cell.algorithm.is_auto() && cell.channels.is_none();
        let auto = timed().find(|(row, _)| is_auto(&row.cell));
        let gain = auto.map(|(row, auto)| {
            let ran_the_same = row.used == best.used && row.used.algorithm.is_some();
            if ran_the_same || auto.low_us <= timing.high_us {
                1.0
            } else {
                auto.median_us / timing.median_us
            }
        });
        let auto_us = auto.map(|(_, auto)| auto.median_us);
        Some(Self { row: best, timing, ties: tied.len(), auto_us, gain })
    }

    fn json(&self) -> Value {
        let Self { row, timing, ties, auto_us, .. } = self;
        let (cell, used) = (json!(row.cell), &row.used);
        let mut winner = json!({
            "cell": row.cell.number, "algorithm": used.algorithm, "protocol": used.protocol,
            "channels": used.channels, "time_us": timing.median_us,
            "busbw_gb_s": row.bus_bandwidth().map(|rate| rate / 1e9), "auto_time_us": auto_us, "ties": ties,
        });
        for axis in Axis::ALL.into_iter().filter(|axis| axis.role() != Role::Setting) {
            winner[axis.name()] = cell[axis.name()].clone();
        }
        winner
    }

    fn fields(&self) -> [String; 9] {
        // What NCCL does not report is shown as what it was asked for.
        let (cell, used) = (&self.row.cell, &self.row.used);
        [
            size::format(self.row.cell.bytes),
            used.algorithm.as_ref().unwrap_or(&cell.algorithm).to_string(),
            used.protocol.or(cell.protocol).map_or("auto", Protocol::name).into(),
            used.channels.or(cell.channels).map_or("auto".into(), |channels| channels.to_string()),
            format!("{:.2}", self.timing.median_us),
            format!("{:.2}", self.row.bus_bandwidth().unwrap_or_default() / 1e9),
            self.gain.map_or("-".into(), |gain| format!("{gain:.2}x")),
            self.ties.to_string(),
            if cell.split == Split::None {
                String::new()
            } else {
                format!("{} ({})", cell.group, hosts(&self.row.location.nodes))
            },
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use collbench_run::samples::measured;

    #[test]
    fn a_gain_is_shown_only_if_the_run_can_tell_it() {
        let row = |algorithm: &str, ran: &str, [low_us, median_us, high_us]: [f64; 3]| {
            let mut row = measured(0, Vec::new()).row;
            (row.cell.algorithm, row.cell.channels, row.used.algorithm) =
                (algorithm.into(), None, Some(ran.into()));
            row.timing = Some(Timing { low_us, high_us, ..Timing::without_samples(median_us) });
            row
        };
        for (ran, auto_us, gain) in [
            ("tree", [19.0, 20.0, 21.0], 2.0),
            ("tree", [10.5, 20.0, 90.0], 1.0),
            ("ring", [19.0, 20.0, 21.0], 1.0),
        ] {
            let candidates = [row("auto", ran, auto_us), row("ring", "ring", [9.0, 10.0, 11.0])];
            assert_eq!(Winner::of(&candidates.each_ref()).unwrap().gain, Some(gain));
        }
    }
}
