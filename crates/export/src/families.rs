//! Families of metrics that carry the `run` label, and their text format.

use std::collections::BTreeMap;

use collbench_core::{Error, Result};
use hyper::body::Bytes;
use prometheus::core::Collector;
use prometheus::{Gauge, IntCounter, Opts, Registry, TextEncoder};

/// The lines of cells are shared between snapshots in pieces of this size.
const PIECE_BYTES: usize = 64 << 10;

/// The families of one run.
pub struct Families {
    registry: Registry,
    run: String,
}

/// Gauges or counters, told apart by their labels.
///
/// The crate's own vectors hash label values without a separator, so they would add the link from rank 1
/// to rank 23 to the one from 12 to 3.
pub struct MetricFamily {
    header: String,
    /// The name and the `run` label.
    line_start: String,
    labels: Vec<&'static str>,
    /// By the text of their other labels.
    values: BTreeMap<String, f64>,
}

/// Gauges that are each set once, so that their lines are rendered only once.
pub struct CellGauges {
    /// It stays empty.
    form: MetricFamily,
    full_pieces: Vec<Bytes>,
    last_piece: String,
}

impl Families {
    pub fn new(run: &str) -> Self {
        Self { registry: Registry::new(), run: run.to_owned() }
    }

    pub fn options(&self, name: &str, help: &str) -> Opts {
        Opts::new(name, help).const_label("run", &self.run)
    }

    pub fn add<T: Collector + Clone + 'static>(&self, family: prometheus::Result<T>) -> Result<T> {
        family
            .and_then(|family| self.registry.register(Box::new(family.clone())).map(|()| family))
            .map_err(|cause| Error::failed("declaring a metric", cause))
    }

    /// Leaves out a family whose value is unknown, since it would show 0.
    pub fn remove<T: Collector + Clone + 'static>(&self, family: &T) -> Result<()> {
        self.registry
            .unregister(Box::new(family.clone()))
            .map_err(|cause| Error::failed("removing a metric", cause))
    }

    pub fn gauge(&self, name: &str, help: &str) -> Result<Gauge> {
        self.add(Gauge::with_opts(self.options(name, help)))
    }

    pub fn counter(&self, name: &str, help: &str) -> Result<IntCounter> {
        self.add(IntCounter::with_opts(self.options(name, help)))
    }

    pub fn gauges(&self, name: &str, help: &str, labels: &[&'static str]) -> MetricFamily {
        self.series("gauge", name, help, labels)
    }

    pub fn cell_gauges(&self, name: &str, help: &str, labels: &[&'static str]) -> CellGauges {
        CellGauges {
            form: self.gauges(name, help, labels),
            full_pieces: Vec::new(),
            last_piece: String::new(),
        }
    }

    pub fn counters(&self, name: &str, help: &str, labels: &[&'static str]) -> MetricFamily {
        self.series("counter", name, help, labels)
    }

    fn series(&self, kind: &str, name: &str, help: &str, labels: &[&'static str]) -> MetricFamily {
        let mut line_start = format!("{name}{{");
        push_label(&mut line_start, "run", &self.run);
        let header = format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        MetricFamily { header, line_start, labels: labels.to_vec(), values: BTreeMap::new() }
    }

    /// The registered families and then `series`, in Prometheus's text format.
    pub fn text<'a>(&self, series: impl IntoIterator<Item = &'a MetricFamily>) -> String {
        let mut text = TextEncoder::new()
            .encode_to_string(&self.registry.gather())
            .expect("the encoder refuses only unnamed or empty families, and the registry yields neither");
        for family in series.into_iter().filter(|family| !family.values.is_empty()) {
            text.push_str(&family.header);
            for (labels, value) in &family.values {
                family.push_line(&mut text, labels, *value);
            }
        }
        text
    }
}

impl MetricFamily {
    /// The value with these labels, which starts at 0.
    pub fn at(&mut self, labels: &[impl AsRef<str>]) -> &mut f64 {
        self.values.entry(self.spell(labels)).or_default()
    }

    fn push_line(&self, text: &mut String, labels: &str, value: f64) {
        text.extend([&self.line_start, labels, "} ", &value.to_string(), "\n"]);
    }

    fn spell(&self, labels: &[impl AsRef<str>]) -> String {
        debug_assert_eq!(labels.len(), self.labels.len());
        let mut text = String::new();
        for (name, value) in self.labels.iter().zip(labels) {
            text.push(',');
            push_label(&mut text, name, value.as_ref());
        }
        text
    }
}

impl CellGauges {
    /// No two calls may have the same labels.
    pub fn add(&mut self, labels: &[impl AsRef<str>], value: f64) {
        if self.last_piece.is_empty() {
            self.last_piece.push_str(&self.form.header);
        } else if self.last_piece.len() >= PIECE_BYTES {
            self.full_pieces.push(Bytes::copy_from_slice(self.last_piece.as_bytes()));
            self.last_piece.clear();
        }
        self.form.push_line(&mut self.last_piece, &self.form.spell(labels), value);
    }

    pub fn text(&self) -> impl Iterator<Item = Bytes> {
        self.full_pieces.iter().cloned().chain([self.last_piece.clone().into()])
    }
}

fn push_label(text: &mut String, name: &str, value: &str) {
    text.extend([name, "=\""]);
    for character in value.chars() {
        match character {
            '\n' => text.push_str("\\n"),
            '"' | '\\' => text.extend(['\\', character]),
            _ => text.push(character),
        }
    }
    text.push('"');
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exposition::Exposition;

    #[test]
    fn labels_are_kept_apart_and_escaped() {
        let families = Families::new("r");
        let mut links = families.counters("links_total", "Help.", &["a", "b"]);
        for labels in [["1", "23"], ["12", "3"], ["1", "23"], ["\"\\", "\n"]] {
            *links.at(&labels) += 0.5;
        }
        let expected = r#"# HELP links_total Help.
# TYPE links_total counter
links_total{run="r",a="1",b="23"} 1
links_total{run="r",a="12",b="3"} 0.5
links_total{run="r",a="\"\\",b="\n"} 0.5
"#;
        assert_eq!(families.text([&links]), expected);
    }

    #[test]
    fn a_snapshot_has_every_earlier_line_once_and_no_later_one() {
        let mut gauges = Families::new("r").cell_gauges("time", "Help.", &["cell"]);
        let mut expected = "# HELP time Help.\n# TYPE time gauge\n".to_owned();
        let mut snapshots = vec![(Exposition::from_iter(gauges.text()), String::new())];
        for cell in 0..10_000 {
            gauges.add(&[cell.to_string()], 2.0);
            expected += &format!("time{{run=\"r\",cell=\"{cell}\"}} 2\n");
            snapshots.extend((cell % 3333 == 0).then(|| (gauges.text().collect(), expected.clone())));
        }
        for (snapshot, expected) in snapshots {
            assert_eq!(std::io::read_to_string(snapshot).unwrap(), expected);
        }
    }
}
