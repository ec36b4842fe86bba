//! Which calls MSCCL's own runtime can be given for a file, as an `msccl_algos` configuration would load it.

use std::path::Path;

use collbench_core::collective::{Placement, Protocol};
use collbench_core::{Error, Result};

use super::document::{PROTOCOLS, spelling};
use super::report::CheckReport;
use super::source::SourceFile;
use super::upstream::{NoteKind, WarningKind};

/// What MSCCL makes of a file under one protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Served {
    /// MSCCL runs a file at its own count only.
    pub channels: u32,
    /// It reads only `inplace`, so a file never serves both.
    pub placement: Placement,
    /// Above this size, its FIFOs jam.
    pub max_bytes: u64,
}

impl Served {
    /// The error says why MSCCL would refuse or misread the file.
    pub fn of(path: &Path, protocol: Protocol) -> Result<Self> {
        let mut source = SourceFile::read(path)?;
        source.overrides.protocol = Some(protocol);
        let CheckReport { summary, warnings, notes, .. } = CheckReport::of(source);
        let Some(summary) = summary else {
            let protocol = spelling(&PROTOCOLS, protocol);
            return Err(Error::Unsupported(format!("under {protocol} it fails `collbench msccl check`")));
        };
        let warnings = warnings.into_iter().filter(|warning| warning.runtimes.include_msccl());
        let (jams, faults): (Vec<_>, Vec<_>) = warnings.partition(|warning| warning.kind == WarningKind::Jam);
        // A configuration replaces the file's own bounds, so a note about those is no obstacle.
        let refusals = notes.into_iter().filter(|note| note.kind == NoteKind::MscclRefuses);
        let mut causes =
            faults.into_iter().map(|fault| fault.message).chain(refusals.map(|note| note.message));
        if let Some(cause) = causes.next() {
            return Err(Error::Unsupported(cause));
        }
        Ok(Self {
            channels: summary.channels,
            placement: if summary.placements.contains(&Placement::In) {
                Placement::In
            } else {
                Placement::Out
            },
            max_bytes: jams.first().and_then(|jam| jam.above_bytes).unwrap_or(u64::MAX),
        })
    }
}
