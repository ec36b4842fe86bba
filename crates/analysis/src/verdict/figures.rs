//! Expected bus bandwidths: the published ones in `figures.csv`, and a user's own table or known-good run.

use std::num::NonZeroU32;
use std::path::Path;
use std::sync::LazyLock;

use collbench_core::collective::Collective;
use collbench_core::table::{self, Record};
use collbench_core::{Error, Result, named_enum};
use collbench_run::{Cell, Engine, Run};

use super::machine::{Inventory, Machine, gpu_model};
use super::reading::{self, Rate};
use crate::grouped;
use crate::sizes::most_asked_bytes;

/// NVIDIA takes a difference of this share from its figures as normal.
pub const TOLERANCE: f64 = 0.05;
/// From this size on, bandwidth has levelled off. It is the size of a figure that states none.
pub const LARGE_BYTES: u64 = 1 << 30;

const KEY_COLUMNS: [&str; 4] = ["gpus_per_node", "nodes", "collective", "busbw_gb_s"];
const OPTIONAL_COLUMNS: [&str; 8] =
    ["gpu", "fabric", "size_bytes", "kind", "cause", "engine", "condition", "source_url"];

static PUBLISHED: LazyLock<Vec<Figure>> = LazyLock::new(|| {
    read("figures.csv".as_ref(), include_str!("figures.csv")).expect("a test reads the shipped table")
});

/// The figures that a run is held against. By default they are the published ones.
#[derive(Clone, Default)]
pub struct Figures {
    /// Those of each file that the user gave, with its name. At their sizes, they replace the published ones.
    own: Vec<(String, Vec<Figure>)>,
    /// What the user says joins the nodes.
    fabric: Option<String>,
}

/// The bus bandwidth of one collective at one size on one kind of machine.
#[derive(Clone, Debug)]
pub struct Figure {
    /// A GPU or fabric of `None` stands for any.
    machine: Machine,
    engine: Engine,
    collective: Collective,
    pub bytes: u64,
    pub busbw_gb_s: f64,
    pub kind: Kind,
    /// The fault with which it was measured. Such a figure is never the expected one.
    pub cause: Option<String>,
    /// Who measured it, and how.
    pub condition: Option<String>,
    /// A URL, or the name of the user's file.
    pub source: String,
    /// What ran, if it comes from a known-good run.
    pub(super) cell: Option<Cell>,
}

named_enum! {
    pub enum Kind as "kind of figure" {
        /// The least that a vendor's health check accepts.
        Threshold = "pass-threshold",
        Measured = "measured",
    }
}

/// The figures of one collective on one machine.
pub struct Curve<'a> {
    /// By size. Of those at one size, the one that counts is last.
    healthy: Vec<&'a Figure>,
    faulty: Vec<&'a Figure>,
}

impl Figures {
    pub fn new(fabric: Option<&str>) -> Self {
        Self { own: Vec::new(), fabric: fabric.map(|name| name.trim().to_lowercase()) }
    }

    /// What the user says joins the nodes.
    pub fn fabric(&self) -> Option<&str> {
        self.fabric.as_deref()
    }

    /// Whether `text` is a table of figures, and so not a run.
    pub fn is_table(text: &str) -> bool {
        table::has_header(text, &["busbw_gb_s"]) && !table::has_header(text, &["time_us"])
    }

    pub fn add_table(&mut self, path: &Path, text: &str) -> Result<()> {
        self.add(path.display().to_string(), read(path, text)?)
    }

    /// Takes the median group of a known-good run at each size.
    pub fn add_run(&mut self, run: &Run) -> Result<()> {
        let mut figures = Vec::new();
        for (test, groups) in reading::tests(run, &self.inventory(run)) {
            let rates = groups.iter().flat_map(|rows| reading::rates_by_size(rows));
            for (bytes, mut rates) in grouped(rates.map(|rate| (rate.row.cell.bytes, rate))) {
                rates.sort_by(|a, b| a.gb_s.total_cmp(&b.gb_s));
                let Rate { row, gb_s } = rates[rates.len() / 2];
                figures.push(Figure {
                    machine: test.machine.clone(),
                    engine: test.engine,
                    collective: test.collective,
                    bytes,
                    busbw_gb_s: gb_s,
                    kind: Kind::Measured,
                    cause: None,
                    condition: None,
                    source: run.name(),
                    cell: Some(row.cell.clone()),
                });
            }
        }
        self.add(run.name(), figures)
    }

    fn add(&mut self, name: String, figures: Vec<Figure>) -> Result<()> {
        if figures.is_empty() {
            return Err(Error::invalid(name, "it holds no bandwidth to expect"));
        }
        self.own.push((name, figures));
        Ok(())
    }

    pub fn inventory<'a>(&'a self, run: &'a Run) -> Inventory<'a> {
        Inventory::of(run, self.fabric.as_deref())
    }

    /// What NCCL should reach at least: the figure for the largest size up to `bytes`.
    pub fn expected(&self, machine: &Machine, collective: Collective, bytes: u64) -> Option<&Figure> {
        self.curve(machine, Engine::Nccl, collective).up_to(bytes)
    }

    /// The figure for exactly a cell's size.
    pub fn for_cell(&self, machine: &Machine, cell: &Cell) -> Option<&Figure> {
        let curve = self.curve(machine, cell.engine, cell.collective);
        curve.up_to(most_asked_bytes(cell)).filter(|it| it.bytes >= cell.bytes)
    }

    pub(crate) fn curve(&self, machine: &Machine, engine: Engine, collective: Collective) -> Curve<'_> {
        let matches = |figure: &&Figure| figure.is_of(machine, engine, collective);
        let own = self.own.iter().flat_map(|(_, figures)| figures).filter(matches);
        let (mut healthy, mut faulty): (Vec<_>, Vec<_>) = own.partition(|it| it.cause.is_none());
        let published = || PUBLISHED.iter().filter(matches);
        // A user's figures for small sizes say nothing of far larger ones.
        let covered_bytes = healthy.iter().map(|it| it.bytes.saturating_mul(2)).max().unwrap_or(0);
        if covered_bytes < LARGE_BYTES {
            healthy.extend(published().filter(|it| it.cause.is_none() && it.bytes > covered_bytes));
        }
        faulty.extend(published().filter(|it| it.cause.is_some()));
        // The bits of positive numbers are in their order.
        healthy.sort_by_key(|it| (it.bytes, it.kind, it.busbw_gb_s.to_bits()));
        Curve { healthy, faulty }
    }

    /// The fabrics that have a figure for this machine's GPUs and nodes.
    pub(super) fn fabrics(&self, machine: &Machine, engine: Engine, collective: Collective) -> Vec<&str> {
        let all = self.own.iter().flat_map(|(_, figures)| figures).chain(&*PUBLISHED);
        let would_match = |it: &&Figure| {
            it.is_of(&Machine { fabric: it.machine.fabric.clone(), ..machine.clone() }, engine, collective)
        };
        let fabrics = all.filter(would_match);
        collbench_core::collective::distinct(fabrics.filter_map(|it| it.machine.fabric.as_deref()))
    }

    /// The user's files of which no figure is for any of `tests`.
    pub(super) fn unmatched(&self, tests: &[&reading::Test]) -> Vec<&str> {
        let is_used =
            |it: &Figure| tests.iter().any(|test| it.is_of(&test.machine, test.engine, test.collective));
        self.own
            .iter()
            .filter(|(_, figures)| !figures.iter().any(is_used))
            .map(|(name, _)| name.as_str())
            .collect()
    }
}

impl Figure {
    /// What a table states, the run must be known to have. Whoever names a known-good run vouches for what is not known.
    fn is_of(&self, machine: &Machine, engine: Engine, collective: Collective) -> bool {
        let agrees = |own: &Option<String>, other: &Option<String>| {
            own.is_none() || own == other || self.cell.is_some() && other.is_none()
        };
        (self.engine, self.collective) == (engine, collective)
            && (self.machine.ranks, self.machine.nodes) == (machine.ranks, machine.nodes)
            && agrees(&self.machine.gpu, &machine.gpu)
            && agrees(&self.machine.fabric, &machine.fabric)
    }

    /// The least bus bandwidth that is as expected.
    pub fn least_gb_s(&self) -> f64 {
        match self.kind {
            Kind::Threshold => self.busbw_gb_s,
            Kind::Measured => (1.0 - TOLERANCE) * self.busbw_gb_s,
        }
    }
}

impl<'a> Curve<'a> {
    /// The figure for the largest size up to `bytes`.
    pub fn up_to(&self, bytes: u64) -> Option<&'a Figure> {
        self.healthy[..self.healthy.partition_point(|it| it.bytes <= bytes)].last().copied()
    }

    /// The figure for the smallest size above `bytes`.
    pub fn above(&self, bytes: u64) -> Option<&'a Figure> {
        self.up_to(self.healthy.get(self.healthy.partition_point(|it| it.bytes <= bytes))?.bytes)
    }

    /// The fault that is known to give this bandwidth at this size. Far below its figure's size, it would give less.
    pub fn cause(&self, Rate { row, gb_s }: Rate) -> Option<&'a str> {
        let holds = |it: &&&Figure| most_asked_bytes(&row.cell) >= it.bytes.min(LARGE_BYTES / 2);
        let mut faults = self.faulty.iter().filter(holds);
        faults.find(|it| (gb_s / it.busbw_gb_s - 1.0).abs() <= TOLERANCE)?.cause.as_deref()
    }
}

fn read(path: &Path, text: &str) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    table::read(path, text, &KEY_COLUMNS, |record| read_figure(path, record).map(|it| figures.push(it)))?;
    Ok(figures)
}

fn read_figure(path: &Path, record: &Record) -> Result<Figure> {
    // A misspelt column would make its figure hold for any GPU or size.
    if let Some(name) =
        record.column_names().find(|name| !KEY_COLUMNS.contains(name) && !OPTIONAL_COLUMNS.contains(name))
    {
        let known = [&KEY_COLUMNS[..], &OPTIONAL_COLUMNS].concat().join(", ");
        return Err(Error::invalid(path.display(), format!("unknown column `{name}`. Known: {known}")));
    }
    let text = |column| record.optional::<String>(column);
    let count = |column| record.required::<NonZeroU32>(column).map(NonZeroU32::get);
    let nodes = count("nodes")?;
    let ranks = count("gpus_per_node")?.checked_mul(nodes);
    let busbw_gb_s: f64 = record.required("busbw_gb_s")?;
    if !(busbw_gb_s.is_finite() && busbw_gb_s > 0.0) {
        return Err(record.fault("busbw_gb_s", "it is not a bandwidth above 0"));
    }
    let machine = Machine {
        gpu: text("gpu")?.as_deref().map(gpu_model),
        ranks: ranks.ok_or_else(|| record.fault("nodes", "they are too many"))?,
        nodes,
        fabric: text("fabric")?.filter(|_| nodes > 1).map(|name| name.to_lowercase()),
    };
    Ok(Figure {
        machine,
        engine: record.optional("engine")?.unwrap_or(Engine::Nccl),
        collective: record.required("collective")?,
        bytes: if text("size_bytes").is_ok_and(|it| it.is_none()) {
            LARGE_BYTES
        } else {
            record.size("size_bytes")?
        },
        busbw_gb_s,
        kind: record.optional("kind")?.unwrap_or(Kind::Measured),
        cause: text("cause")?,
        condition: text("condition")?,
        source: text("source_url")?.unwrap_or_else(|| path.display().to_string()),
        cell: None,
    })
}
