//! The verdict on a file, as `msccl check` prints it.

use std::fmt;
use std::path::Path;

use collbench_core::Result;
use collbench_core::collective::names::counted;
use collbench_core::collective::{Collective, Placement, Protocol};

use super::check::{CheckedFile, check};
use super::document::{FileFault, PROTOCOLS, spelling};
use super::source::{self, SourceFile};
use super::upstream::{self, Note, Warning};
use crate::verify::least_depth;

/// The fields are those of the JSON result.
#[derive(Debug, serde::Serialize)]
pub struct CheckReport {
    pub file: String,
    pub valid: bool,
    /// The first few of each kind, causes before effects.
    pub faults: Vec<FileFault>,
    pub faults_found: usize,
    pub warnings: Vec<Warning>,
    pub notes: Vec<Note>,
    #[serde(flatten)]
    pub summary: Option<Summary>,
    #[serde(skip)]
    fault_lines: Vec<String>,
}

/// What a valid file is.
#[derive(Debug, serde::Serialize)]
pub struct Summary {
    pub collective: Collective,
    pub ranks: u32,
    pub root: Option<u32>,
    pub placements: Vec<Placement>,
    pub protocol: Protocol,
    pub channels: u32,
    pub steps: u32,
    /// The least FIFO depth that completes with one chunk in each message.
    pub fifo_chunks: u32,
}

impl CheckReport {
    /// Checks a file, a folder's files or a configuration's. An error means that something was unreadable.
    pub fn all(path: &Path) -> Result<Vec<Self>> {
        source::each(path, Self::of)
    }

    pub(super) fn of(SourceFile { path, text, overrides }: SourceFile) -> Self {
        let CheckedFile { document, faults, proofs } = check(text, overrides.protocol);
        let mut report = Self {
            file: path.display().to_string(),
            valid: faults.is_empty(),
            faults: faults.sorted(),
            faults_found: faults.count(),
            warnings: Vec::new(),
            notes: Vec::new(),
            summary: None,
            fault_lines: faults.lines(&path),
        };
        if let (Some(document), Some((program, proof))) = (&document, proofs.first()) {
            let header = &document.header;
            let fifo_chunks = least_depth(program, 1);
            let jams = upstream::jams(header, overrides.bounds(header), program, fifo_chunks);
            report.warnings = [upstream::limits(document), jams, upstream::misreadings(document)].concat();
            report.notes = upstream::dialect_notes(document);
            report.summary = Some(Summary {
                collective: header.collective,
                ranks: header.ranks,
                root: proof.root,
                placements: header.placements().collect(),
                protocol: header.protocol,
                channels: header.channels,
                steps: program.step_count(),
                fifo_chunks,
            });
        }
        report
    }
}

impl fmt::Display for CheckReport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = &self.file;
        match &self.summary {
            Some(summary) => writeln!(formatter, "{file}: valid: {summary}")?,
            None => writeln!(formatter, "{file}: invalid: {}", counted(self.faults_found, "fault"))?,
        }
        self.fault_lines.iter().try_for_each(|line| writeln!(formatter, "{line}"))?;
        for Warning { site, message, .. } in &self.warnings {
            writeln!(formatter, "{file}:{}: warning: {message}", site.line)?;
        }
        self.notes.iter().try_for_each(|note| writeln!(formatter, "{file}: note: {}", note.message))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let collective = match self.collective {
            Collective::Custom => "no stated result",
            collective => collective.name(),
        };
        let root = self.root.map_or(String::new(), |root| format!(", root {root}"));
        let placement = match self.placements[..] {
            [Placement::In] => "in place",
            [Placement::Out] => "out of place",
            _ => "in and out of place",
        };
        let [ranks, channels, steps] =
            [(self.ranks, "rank"), (self.channels, "channel"), (self.steps, "step")]
                .map(|(count, noun)| counted(count, noun));
        let protocol = spelling(&PROTOCOLS, self.protocol);
        write!(formatter, "{collective}, {ranks}{root}, {placement}, {protocol}, {channels}, {steps}")
    }
}
