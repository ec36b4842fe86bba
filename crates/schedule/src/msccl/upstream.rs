//! What would go wrong if MSCCL's or RCCL's runtime were given a file that is right.

use collbench_core::collective::{Collective, Protocol, size};
use itertools::Itertools;

use super::bounds::Bounds;
use super::check::upstream_depth;
use super::document::{Action, Block, Document, FileLocation, Gpu, Header, Instruction, PROTOCOLS, spelling};
use crate::verify::{Program, least_depth};

/// The most chunks of a step, and so of a message.
const MAX_COUNT: u32 = 71;
/// The sources that the runtimes' fused reduce has room for.
const MAX_FUSED_SOURCES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum WarningKind {
    /// A runtime's tables are too small for the file.
    Limit,
    /// A runtime's FIFOs fill up and the operation hangs.
    Jam,
    /// A runtime's loader reads the file as another one.
    Misread,
}

/// The runtimes that something applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtimes {
    Msccl,
    Rccl,
    Both,
}

/// Why a runtime would refuse a file's dialect, or never choose the file.
#[derive(Debug, serde::Serialize)]
#[serde(transparent)]
pub struct Note {
    #[serde(skip)]
    pub kind: NoteKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoteKind {
    MscclRefuses,
    /// The file's own bounds admit no size.
    MscclNeverSelects,
    RcclRefuses,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Warning {
    pub kind: WarningKind,
    #[serde(skip)]
    pub runtimes: Runtimes,
    pub message: String,
    #[serde(flatten)]
    pub site: FileLocation,
    /// For a jam, the size of the larger buffer above which it happens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub above_bytes: Option<u64>,
}

impl Runtimes {
    pub fn include_msccl(self) -> bool {
        self != Self::Rccl
    }

    fn name(self) -> &'static str {
        match self {
            Self::Msccl => "MSCCL",
            Self::Rccl => "RCCL",
            Self::Both => "MSCCL and RCCL",
        }
    }
}

impl Warning {
    fn new(kind: WarningKind, runtimes: Runtimes, site: FileLocation, cause: String) -> Self {
        Self { kind, runtimes, message: site.introduce(cause), site, above_bytes: None }
    }
}

/// The worst breach of each of the runtimes' limits.
pub fn limits(document: &Document) -> Vec<Warning> {
    let (header, gpus) = (&document.header, || document.gpus.iter());
    let steps = || {
        let blocks = document.blocks();
        blocks.flat_map(|(gpu, block)| block.steps.iter().map(move |step| (gpu.step_site(block, step), step)))
    };
    let per_channel = |peer: fn(&Block) -> i32| {
        gpus().map(move |gpu| {
            let blocks = gpu.blocks.iter().filter(|block| peer(block) >= 0).counts_by(|block| block.channel);
            (gpu.site(), blocks.into_values().max().unwrap_or(0))
        })
    };
    // The loaders keep `algo`, every `gpu`, and the blocks and steps of their own rank.
    let elements = |gpu: &Gpu| {
        1 + document.gpus.len() + gpu.blocks.iter().map(|block| 1 + block.steps.len()).sum::<usize>()
    };
    let offset =
        |step: &Instruction| step.addresses().map(|address| address.offset as usize).max().unwrap_or(0);
    let channels = std::iter::once((FileLocation::line(header.line), header.channels as usize));
    let lengths = document.blocks().map(|(gpu, block)| (gpu.block_site(block), block.steps.len()));
    let counts = steps().map(|(site, step)| (site, step.count as usize));
    let breaches = [
        breach("channels", [32, 128], channels),
        breach("blocks", [216, 64], gpus().map(|gpu| (gpu.site(), gpu.blocks.len()))),
        breach("steps", [256, 64], lengths),
        breach("sending blocks on a channel", [32, 32], per_channel(|block| block.send)),
        breach("receiving blocks on a channel", [32, 32], per_channel(|block| block.receive)),
        breach("chunks in a step", [MAX_COUNT as usize; 2], counts),
        breach("as a chunk offset", [32767, 32767], steps().map(|(site, step)| (site, offset(step)))),
        breach("XML elements", [4096, 4096], gpus().map(|gpu| (gpu.site(), elements(gpu)))),
    ];
    breaches.into_iter().flatten().collect()
}

fn breach(
    what: &str,
    [msccl, rccl]: [usize; 2],
    amounts: impl Iterator<Item = (FileLocation, usize)>,
) -> Option<Warning> {
    let (site, amount) = amounts.reduce(|worst, next| if next.1 > worst.1 { next } else { worst })?;
    let (runtimes, limits) = match (amount > msccl, amount > rccl) {
        (false, false) => return None,
        (true, false) => (Runtimes::Msccl, format!("MSCCL's limit of {msccl}")),
        (false, true) => (Runtimes::Rccl, format!("RCCL's limit of {rccl}")),
        (true, true) => (Runtimes::Both, format!("MSCCL's limit of {msccl} and RCCL's of {rccl}")),
    };
    Some(Warning::new(WarningKind::Limit, runtimes, site, format!("{amount} {what} is above {limits}")))
}

/// The size above which each runtime's FIFOs jam, because a step no longer fits one message.
/// `fifo_chunks` is the least depth that completes with one chunk in each message.
pub fn jams(header: &Header, bounds: Bounds, program: &Program, fifo_chunks: u32) -> Vec<Warning> {
    let depth = upstream_depth(header.protocol);
    if fifo_chunks <= depth {
        return Vec::new();
    }
    // Fuller messages never need deeper FIFOs, so this finds the fewest chunks a message that complete.
    let batches: Vec<u32> = (1..=MAX_COUNT).collect();
    let least_batch = batches.get(batches.partition_point(|&batch| least_depth(program, batch) > depth));
    let message_sizes: &[(Runtimes, u64)] = match header.protocol {
        Protocol::Simple => &[(Runtimes::Both, 2 << 20)],
        Protocol::Ll => &[(Runtimes::Msccl, 32 << 10), (Runtimes::Rccl, 16 << 10)],
        Protocol::Ll128 => &[(Runtimes::Msccl, 576_000), (Runtimes::Rccl, 50_176)],
    };
    let warnings = message_sizes.iter().map(|&(runtimes, message_bytes)| {
        let above =
            least_batch.map_or(0, |&batch| message_bytes / u64::from(batch) * u64::from(header.chunks));
        let selected = bounds.contains((above + u64::from(header.chunks)).max(bounds.min_bytes));
        let cause = format!(
            "{} would hang above {} under {}, where FIFOs hold {depth} messages and the file needs up to \
             {fifo_chunks}; the file's sizes ({bounds}) {}",
            runtimes.name(),
            size::format(above),
            spelling(&PROTOCOLS, header.protocol),
            if selected { "include such calls" } else { "keep such calls away" },
        );
        let warning = Warning::new(WarningKind::Jam, runtimes, FileLocation::line(header.line), cause);
        Warning { above_bytes: Some(above), ..warning }
    });
    warnings.collect()
}

/// The first place of each pattern that the loaders get wrong.
pub fn misreadings(document: &Document) -> Vec<Warning> {
    let quirks = [
        (document.header.quirks.octal_line, "the runtimes read a leading 0 as octal"),
        (document.header.quirks.other_case_line, "the runtimes do not know a name in this letter case"),
    ];
    let mut found = Vec::from_iter(
        quirks.into_iter().filter_map(|(line, cause)| Some((FileLocation::line(line?), cause))),
    );
    for (gpu, block) in document.blocks() {
        let mut fused = 1;
        for (position, step) in block.steps.iter().enumerate() {
            let next = block.steps.get(position + 1);
            let fuses = next.filter(|next| upstream_fuses(step, next));
            fused = if fuses.is_some() { fused + 1 } else { 1 };
            let cause = match (step.action, next) {
                (Action::Nop, _) if step.dependency.is_none() => {
                    "a nop without a dependency makes the runtimes misnumber the later steps"
                }
                (Action::Nop, None) => "the runtimes drop a nop that ends a block",
                (Action::Nop, Some(next)) if next.action != Action::Nop && next.dependency.is_none() => {
                    "the runtimes need the step after a nop to have a dependency of its own"
                }
                _ if fuses.is_some_and(|next| next.count != step.count) => {
                    "the runtimes fuse this reduce with the next one, although their cnt differs"
                }
                _ if fuses.is_some_and(|next| next.source == next.destination) => {
                    "the runtimes fuse this reduce with the next one, which reads its result"
                }
                _ if fused > MAX_FUSED_SOURCES => {
                    "the runtimes may fuse more than the 16 reduces that they have room for"
                }
                _ => continue,
            };
            if found.iter().all(|(_, known)| *known != cause) {
                found.push((gpu.step_site(block, step), cause));
            }
        }
    }
    found
        .into_iter()
        .map(|(site, cause)| Warning::new(WarningKind::Misread, Runtimes::Both, site, cause.into()))
        .collect()
}

fn upstream_fuses(step: &Instruction, next: &Instruction) -> bool {
    (step.action, next.action) == (Action::Reduce, Action::Reduce)
        && (step.destination, step.source.buffer) == (next.destination, next.source.buffer)
        && !step.signals
        && next.dependency.is_none()
}

/// Most files suit only one of the two runtimes.
pub fn dialect_notes(document: &Document) -> Vec<Note> {
    use NoteKind::{MscclNeverSelects, MscclRefuses, RcclRefuses};
    let header = &document.header;
    let name = header.collective_name;
    let is_fused = |step: &Instruction| step.receives() && step.action != Action::Receive;
    let mut notes = Vec::new();
    let mut note = |kind, message: &str| notes.push(Note { kind, message: message.into() });
    if !header.has_name {
        note(MscclRefuses, "MSCCL requires the attribute `name`");
    }
    if matches!(name, "reducescatter" | "gather" | "scatter" | "send" | "recv" | "alltoallv") {
        note(MscclRefuses, &format!("MSCCL does not know coll=\"{name}\""));
    }
    if header.threads.is_some_and(|threads| threads % 32 != 0) {
        note(MscclRefuses, "MSCCL requires nthreads to be a multiple of 32");
    }
    if header.max_bytes == Some(0) {
        note(MscclNeverSelects, "MSCCL never selects a file with maxBytes=\"0\"");
    }
    if header.in_place && header.collective == Collective::AllToAll {
        note(MscclRefuses, "MSCCL refuses an all-to-all in place");
    }
    if !header.is_rccl_dialect() {
        note(RcclRefuses, "RCCL requires `outofplace`, `minBytes` and `maxBytes`");
    }
    if matches!(name, "reduce_scatter" | "custom") {
        note(RcclRefuses, &format!("RCCL does not know coll=\"{name}\""));
    }
    if document.steps().any(is_fused) {
        note(RcclRefuses, "RCCL 2.21.5 cannot launch rcs, rrs, rrc or rrcs steps");
    }
    notes
}
