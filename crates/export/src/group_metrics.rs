//! The bandwidth of nodes and of pairs in a split sweep, in series that grow no faster than the job.

use std::collections::BTreeMap;

use collbench_run::{Engine, Location, Row, Split};

use super::families::{Families, MetricFamily};

/// All pairs of 90 nodes. Of more, the slowest are kept.
const MOST_PAIRS: usize = 4096;

/// Each group's place, and its highest bus bandwidth in bytes a second. That is 0 while it has only faults.
#[derive(Default)]
pub struct GroupMetrics(BTreeMap<(Engine, Split, u32), (Location, f64)>);

impl GroupMetrics {
    pub fn add(&mut self, row: &Row) {
        let (cell, rate) = (&row.cell, row.bus_bandwidth().filter(|rate| rate.is_finite()));
        let is_about_nodes = cell.ranks > 1 && (cell.split == Split::Node || cell.split.has_rounds());
        if is_about_nodes && (rate.is_some() || row.is_fault()) {
            let key = (cell.engine, cell.split, cell.group);
            let (_, best) = self.0.entry(key).or_insert_with(|| (row.location.clone(), 0.0));
            *best = best.max(rate.unwrap_or(0.0));
        }
    }

    pub fn series(&self, families: &Families) -> [MetricFamily; 2] {
        [self.nodes(families), self.pairs(families)]
    }

    fn nodes(&self, families: &Families) -> MetricFamily {
        let mut series = families.gauges(
            "collbench_node_bus_bandwidth_bytes_per_second",
            "The highest bus bandwidth of a node or one of its rails, alone or with its best partner.",
            &["engine", "split", "host", "rail"],
        );
        for ((engine, split, _), (location, rate)) in &self.0 {
            let (split, rail) =
                (split.to_string(), location.rail.map(|rail| rail.to_string()).unwrap_or_default());
            for node in &location.nodes {
                let best = series.at(&[engine.name(), &split, node, &rail]);
                *best = best.max(*rate);
            }
        }
        series
    }

    fn pairs(&self, families: &Families) -> MetricFamily {
        let mut series = families.gauges(
            "collbench_pair_bus_bandwidth_bytes_per_second",
            "The highest bus bandwidth of two nodes, or of their slowest rail. Only the slowest 4096 pairs have a series.",
            &["engine", "split", "host", "peer"],
        );
        let mut pairs = BTreeMap::new();
        for (&(engine, split, _), (location, rate)) in &self.0 {
            if let [host, peer] = &location.nodes[..] {
                let least = pairs.entry((engine, split, host, peer)).or_insert(*rate);
                *least = least.min(*rate);
            }
        }
        let mut pairs = Vec::from_iter(pairs);
        pairs.sort_by(|a, b| a.1.total_cmp(&b.1));
        for ((engine, split, host, peer), rate) in pairs.into_iter().take(MOST_PAIRS) {
            *series.at(&[engine.name(), &split.to_string(), host, peer]) = rate;
        }
        series
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metrics::Metrics;
    use collbench_run::samples::measured;
    use collbench_run::{Cell, Run, Timing};

    #[test]
    fn all_pairs_of_a_large_cluster_take_a_bounded_number_of_series() {
        let pairs = (0..128).flat_map(|high| (0..high).map(move |low| [low, high]));
        let row = |(nodes, group): ([u32; 2], u32)| {
            let row = measured(0, Vec::new()).row;
            Row {
                cell: Cell { number: group, split: Split::Pairs, group, ..row.cell.clone() },
                location: Location {
                    nodes: nodes.map(|node| format!("n{node}")).into(),
                    ..Location::default()
                },
                timing: Some(Timing::without_samples(if nodes[1] == 127 { 16.0 } else { 8.0 })),
                ..row
            }
        };
        let run = Run::of_rows(pairs.zip(0..).map(row).collect());
        let text = std::io::read_to_string(Metrics::rebuilt(&run).unwrap()).unwrap();
        let lines = |name: &str| {
            Vec::from_iter(text.lines().filter(|line| line.starts_with(&format!("collbench_{name}"))))
        };
        assert_eq!(["node_bus", "pair_bus", "cell_info"].map(|name| lines(name).len()), [128, MOST_PAIRS, 1]);
        let slow = |name| lines(name).iter().filter(|line| line.ends_with(" 96000000")).count();
        assert_eq!(["node_bus", "pair_bus", "bus_bandwidth"].map(slow), [1, 127, 1]);
        assert!(lines("operation_seconds")[0].contains(r#"split="pairs",group="slowest""#));
        assert!(text.contains(r#"status="ok"} 8128"#));
    }
}
