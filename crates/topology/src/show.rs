//! A machine as `topo show` gives it: the tree of devices and the matrix of paths.

use std::fmt;

use collbench_core::Result;
use collbench_core::collective::names::counted;
use collbench_core::settings::Settings;
use itertools::Itertools;
use serde::Serialize;

use super::machine::{Kind, LinkKind, Machine, UNLIMITED_GB_S};
use super::paths::{PathType, Paths, Rules};

#[derive(Serialize)]
pub struct View {
    /// More than one in an NVLink domain.
    pub hosts: usize,
    pub cpus: Vec<DeviceView>,
    /// From each GPU by rank: to each GPU, and then to each net.
    pub paths: Vec<Vec<PathView>>,
}

#[derive(Serialize)]
pub struct DeviceView {
    pub name: String,
    pub detail: String,
    /// Of the link to its parent, unless that has no limit.
    pub link_gb_s: Option<f32>,
    /// The links that are not part of the tree.
    pub links: Vec<SideLink>,
    pub children: Vec<DeviceView>,
    #[serde(skip)]
    pub(super) kind: Kind,
}

#[derive(Serialize)]
pub struct SideLink {
    pub to: String,
    pub gb_s: f32,
}

#[derive(Serialize)]
pub struct PathView {
    from: String,
    to: String,
    #[serde(rename = "type")]
    kind: PathType,
    gb_s: f32,
}

impl View {
    pub fn new(machine: &Machine, settings: &Settings) -> Result<Self> {
        let paths = Paths::new(machine, Rules::new(settings)?);
        let gpus: Vec<usize> = machine.ranked_gpus().iter().map(|gpu| gpu.vertex).collect();
        let nets = machine.nets.iter().unique_by(|net| net.dev).sorted_by_key(|net| net.dev).collect_vec();
        let view = |from: usize, to: usize| {
            let ([from_name, to_name], path) =
                ([from, to].map(|end| machine.vertices[end].name.clone()), paths.get(from, to));
            PathView { from: from_name, to: to_name, kind: path.kind, gb_s: rounded(path.gb_s) }
        };
        let targets = || gpus.iter().copied().chain(nets.iter().map(|net| net.vertex));
        Ok(Self {
            hosts: machine.hosts(),
            cpus: machine.cpus.iter().map(|cpu| DeviceView::new(machine, cpu.vertex)).collect(),
            paths: gpus.iter().map(|&from| targets().map(|to| view(from, to)).collect()).collect(),
        })
    }
}

/// Hides the noise that sums of floats gather.
fn rounded(gb_s: f32) -> f32 {
    (gb_s * 1000.0).round() / 1000.0
}

impl DeviceView {
    fn new(machine: &Machine, index: usize) -> Self {
        let vertex = &machine.vertices[index];
        let is_child = |other: &usize| machine.vertices[*other].parent == Some(index);
        let side_links = machine.links_of(index).filter(|link| {
            let is_in_tree = matches!(link.kind, LinkKind::Pci | LinkKind::Port)
                && (vertex.parent == Some(link.to) || is_child(&link.to));
            !is_in_tree && link.to != index
        });
        Self {
            name: vertex.name.clone(),
            detail: vertex.detail.clone(),
            link_gb_s: machine.uplink_gb_s(index).filter(|&gb_s| gb_s < UNLIMITED_GB_S),
            links: side_links
                .map(|link| SideLink { to: machine.vertices[link.to].name.clone(), gb_s: rounded(link.gb_s) })
                .collect(),
            children: (0..machine.vertices.len())
                .filter(is_child)
                .map(|child| Self::new(machine, child))
                .collect(),
            kind: vertex.kind,
        }
    }

    /// `indent` goes before the lines of its children.
    fn write(&self, out: &mut fmt::Formatter, indent: &str) -> fmt::Result {
        write!(out, "{}", self.name)?;
        if !self.detail.is_empty() {
            write!(out, " ({})", self.detail)?;
        }
        if let Some(gb_s) = self.link_gb_s {
            write!(out, "  {gb_s} GB/s")?;
        }
        for alike in self.links.chunk_by(|first, second| first.gb_s == second.gb_s) {
            let names = alike.iter().map(|link| &link.to).join(", ");
            let speed = if alike[0].gb_s < UNLIMITED_GB_S {
                format!("{} GB/s", alike[0].gb_s)
            } else {
                "no limit".into()
            };
            write!(out, "  [{speed} to {names}]")?;
        }
        writeln!(out)?;
        for (position, child) in self.children.iter().enumerate() {
            let (branch, below) =
                if position + 1 == self.children.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            write!(out, "{indent}{branch}")?;
            child.write(out, &format!("{indent}{below}"))?;
        }
        Ok(())
    }
}

impl fmt::Display for View {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.hosts > 1 {
            writeln!(
                out,
                "An NVLink domain: {} on {} hosts\n",
                counted(self.paths.len(), "GPU"),
                self.hosts
            )?;
        }
        self.cpus.iter().try_for_each(|cpu| cpu.write(out, ""))?;
        let Some(first_row) = self.paths.first() else { return Ok(()) };
        let cell = |path: &PathView| {
            if path.from == path.to { "-".into() } else { format!("{} {}", path.kind, path.gb_s) }
        };
        let widest = |column: usize| {
            self.paths.iter().map(|row| cell(&row[column]).len().max(row[column].to.len())).max()
        };
        let widths: Vec<usize> = (0..first_row.len()).filter_map(widest).collect();
        writeln!(out, "\nPaths from each GPU: type and GB/s")?;
        let header = ("", first_row.iter().map(|path| path.to.clone()).collect::<Vec<_>>());
        let rows = self.paths.iter().map(|row| (row[0].from.as_str(), row.iter().map(cell).collect()));
        let name_width = self.paths.iter().map(|row| row[0].from.len()).fold(6, usize::max);
        for (name, cells) in std::iter::once(header).chain(rows) {
            let cells: String =
                cells.iter().zip(&widths).map(|(cell, width)| format!("  {cell:width$}")).collect();
            writeln!(out, "{name:name_width$}{}", cells.trim_end())?;
        }
        Ok(())
    }
}
