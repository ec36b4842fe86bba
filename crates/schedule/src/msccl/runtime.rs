//! Which calls MSCCL's own runtime can be given for a file, as an `msccl_algos` configuration would load it.

use std::path::Path;

use collbench_core::collective::{Placement, Protocol};
use collbench_core::{Error, Result};

use super::bounds::Bounds;
use super::check::{CheckedFile, check};
use super::document::{PROTOCOLS, spelling};
use super::source::SourceFile;
use super::upstream::{self, NoteKind};
use crate::verify::least_depth;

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
        let refuse = |cause: &str| Err(Error::Unsupported(cause.into()));
        let CheckedFile { document, proofs, .. } = check(SourceFile::read(path)?.text, Some(protocol));
        let (Some(document), Some((program, _))) = (&document, proofs.first()) else {
            return refuse(&format!(
                "under {} it fails `collbench msccl check`",
                spelling(&PROTOCOLS, protocol)
            ));
        };
        let header = &document.header;
        let warnings = [upstream::limits(document), upstream::misreadings(document)].concat();
        let faults = warnings.into_iter().filter(|warning| warning.runtimes.include_msccl());
        // A configuration replaces the file's own bounds, so a note about those is no obstacle.
        let refusals =
            upstream::dialect_notes(document).into_iter().filter(|note| note.kind == NoteKind::MscclRefuses);
        if let Some(cause) = faults.map(|fault| fault.message).chain(refusals.map(|note| note.message)).next()
        {
            return refuse(&cause);
        }
        let jams = upstream::jams(header, Bounds::of(header), program, least_depth(program, 1));
        let first_jam = jams.iter().find(|jam| jam.runtimes.include_msccl());
        Ok(Self {
            channels: header.channels,
            placement: if header.in_place { Placement::In } else { Placement::Out },
            max_bytes: first_jam.and_then(|jam| jam.above_bytes).unwrap_or(u64::MAX),
        })
    }
}
