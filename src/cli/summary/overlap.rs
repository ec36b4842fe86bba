//! The table of `--overlap`: what each channel count costs the matrix product, and the time for both.

use collbench_core::collective::{GemmShape, Protocol, size};
use collbench_run::{OverlapTimes, Row};
use serde::Serialize;

use super::title;
use crate::cli::columns;

/// The candidate that finishes first with its product, among those that asked for one channel count.
#[derive(Serialize)]
pub struct Line {
    #[serde(skip)]
    title: String,
    cell: u32,
    overlap: GemmShape,
    bytes: u64,
    channels: Option<u32>,
    algorithm: String,
    protocol: Option<Protocol>,
    both_us: f64,
    product_slowdown: f64,
    collective_slowdown: f64,
}

/// `candidates` share an engine and a size.
pub fn lines(candidates: &[&Row], several_shapes: bool) -> Vec<Line> {
    let mut lines: Vec<Line> = candidates.iter().filter_map(|row| Line::of(row, several_shapes)).collect();
    lines.sort_by(|a, b| a.channels.cmp(&b.channels).then(a.both_us.total_cmp(&b.both_us)));
    lines.dedup_by_key(|line| line.channels);
    lines
}

pub fn tables(lines: &[Line]) -> String {
    let mut sorted = Vec::from_iter(lines);
    sorted.sort_by_key(|line| &line.title);
    let table = |lines: &[&Line]| {
        let header =
            ["size", "channels", "algorithm", "protocol", "both (us)", "product slowed", "collective slowed"];
        let rows =
            Vec::from_iter([header.map(String::from)].into_iter().chain(lines.iter().map(|it| it.fields())));
        format!("\n{}\n{}", lines[0].title, columns(&rows))
    };
    sorted.chunk_by(|a, b| a.title == b.title).map(table).collect()
}

impl Line {
    fn of(row: &Row, several_shapes: bool) -> Option<Self> {
        let (cell, overlap) = (&row.cell, row.overlap?);
        let OverlapTimes { both, product, collective } = overlap.times?;
        Some(Self {
            title: format!("{}, beside {}", title(row, several_shapes), overlap.shape),
            cell: cell.number,
            overlap: overlap.shape,
            bytes: cell.bytes,
            channels: cell.channels,
            algorithm: row.used.algorithm.as_ref().unwrap_or(&cell.algorithm).to_string(),
            protocol: row.used.protocol.or(cell.protocol),
            both_us: both.median_us,
            product_slowdown: product.slowdown(),
            collective_slowdown: collective.slowdown(),
        })
    }

    fn fields(&self) -> [String; 7] {
        [
            size::format(self.bytes),
            self.channels.map_or("auto".into(), |channels| channels.to_string()),
            self.algorithm.clone(),
            self.protocol.map_or("auto", Protocol::name).into(),
            format!("{:.1}", self.both_us),
            format!("{:.2}x", self.product_slowdown),
            format!("{:.2}x", self.collective_slowdown),
        ]
    }
}
