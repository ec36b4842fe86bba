//! A proven MSCCL file, ready to give schedules.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use collbench_core::collective::{Collective, Placement, Protocol, ReduceOp};
use collbench_core::{Error, Result};
use itertools::Itertools;

use super::bounds::Bounds;
use super::check::{CheckedFile, check};
use super::document::{Document, Header, PROTOCOLS, spelling};
use super::layout::{Chunking, DirectWrites, FilePlan};
use super::source::{self, SourceFile};
use super::translate::translate;
use crate::algorithm::MIN_BYPASS_BYTES;
use crate::verify::{CellMap, Values};
use crate::{BufferKind, Schedule, Shape};

/// The most terms in all outputs of a file that states no result. Each is computed again to check a run.
const MAX_CUSTOM_TERMS: u64 = 1 << 24;

/// A range of output bytes, and the (rank, first input byte) of each term that is reduced into it.
pub type OutputRange = (Range<u64>, Vec<(u32, u64)>);

/// For each rank and output chunk, the (rank, input chunk) of its terms.
type Outputs = Vec<Vec<Vec<(u32, u32)>>>;

/// An MSCCL XML file that has been proven right. Clones share their steps.
#[derive(Clone, Debug)]
pub struct MscclFile {
    name: Arc<str>,
    path: Arc<Path>,
    checksum: u32,
    header: Header,
    bounds: Bounds,
    root: Option<u32>,
    connections: u32,
    placements: Arc<[UnderPlacement]>,
}

/// What a file does under one placement.
#[derive(Debug)]
struct UnderPlacement {
    plan: FilePlan,
    /// Empty if the collective states the result.
    outputs: Outputs,
    /// Found when they are first wanted.
    direct_writes: OnceLock<Option<DirectWrites>>,
}

impl MscclFile {
    /// Reads and verifies a file. The error lists its faults.
    pub fn load(path: &Path) -> Result<Self> {
        Self::from_source(SourceFile::read(path)?)
    }

    /// Loads a file, a folder's files in the order of their names, or the files of an `msccl_algos`
    /// configuration in its order. The error lists the faults of all of them.
    ///
    /// A configuration may list a file twice. Later files with the same stem get `#2`, `#3` and so on.
    pub fn load_all(path: &Path) -> Result<Vec<Self>> {
        let (mut files, mut errors) = (Vec::new(), Vec::new());
        let mut namesakes: HashMap<Arc<str>, u32> = HashMap::new();
        for outcome in source::each(path, Self::from_source)? {
            match outcome {
                Ok(mut file) => {
                    let number = namesakes.entry(file.name.clone()).or_default();
                    *number += 1;
                    if *number > 1 {
                        file.name = format!("{}#{number}", file.name).into();
                    }
                    files.push(file);
                }
                Err(error) => errors.push(error.to_string()),
            }
        }
        if errors.is_empty() { Ok(files) } else { Err(Error::Invalid(errors.join("\n"))) }
    }

    pub(super) fn from_source(SourceFile { path, text, overrides }: SourceFile) -> Result<Self> {
        let checksum = crc32fast::hash(format!("{text}{overrides:?}").as_bytes());
        let CheckedFile { document, faults, proofs } = check(text, overrides.protocol);
        let Some(document) = document.filter(|_| faults.is_empty()) else {
            return Err(Error::Invalid(faults.lines(&path).join("\n")));
        };
        let messages = document.steps().filter(|step| step.sends());
        let pieces = messages.map(|step| step.count).max().unwrap_or(1);
        let placements = proofs.iter().map(|(program, proof)| {
            let (memory, ranks) = (program.memory.clone(), translate(&document, program, proof));
            let outputs =
                outputs(&memory, &proof.values).map_err(|cause| Error::invalid(path.display(), cause))?;
            let (channels, fifo_depth) = (document.header.channels, proof.fifo_depth);
            let plan = FilePlan { memory, ranks, channels, pieces, fifo_depth };
            Ok(UnderPlacement { plan, outputs, direct_writes: OnceLock::new() })
        });
        // It goes into rows, tables and labels, each of which is one line.
        let name = path.file_stem().unwrap_or_default().to_string_lossy().replace(char::is_control, "_");
        Ok(Self {
            name: name.into(),
            path: std::path::absolute(&path).unwrap_or(path.clone()).into(),
            checksum,

            bounds: overrides.bounds(&document.header),
            root: proofs.first().and_then(|(_, proof)| proof.root),
            connections: connections(&document),
            placements: placements.collect::<Result<_>>()?,
            header: document.header,
        })
    }

    /// Tells this file, with a configuration's overrides, from others of its name.
    pub fn checksum(&self) -> u32 {
        self.checksum
    }

    /// The file's stem.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `Custom` if the file states no result.
    pub fn collective(&self) -> Collective {
        self.header.collective
    }

    /// The number of ranks that it is written for.
    pub fn ranks(&self) -> u32 {
        self.header.ranks
    }

    /// The channels of one copy.
    pub fn channels(&self) -> u32 {
        self.header.channels
    }

    /// The chunks into which the API's count is cut.
    pub fn block_chunks(&self) -> u32 {
        self.header.block_chunks()
    }

    /// The protocol that it declares.
    pub fn protocol(&self) -> Protocol {
        self.header.protocol
    }

    /// Whether it runs under this placement.
    pub fn supports(&self, placement: Placement) -> bool {
        self.header.supports(placement)
    }

    /// The root that the result shows, if the collective has one.
    pub fn root(&self) -> Option<u32> {
        self.root
    }

    /// The most incoming connections that a rank has in one copy.
    pub fn connections(&self) -> u32 {
        self.connections
    }

    /// Whether its schedules are right under `avg` and `premulsum`. A lone rank may never read its input,
    /// and a file that states no result has no complete sum to divide.
    pub fn supports_scaling(&self) -> bool {
        self.collective() != Collective::Custom && (self.ranks() > 1 || !self.collective().reduces())
    }

    /// Whether upstream would give this call to the file. Unlike upstream, it also compares the root.
    #[expect(clippy::too_many_arguments, reason = "each is one term of upstream's rule")]
    pub fn selects(
        &self,
        collective: Collective,
        ranks: u32,
        placement: Placement,
        root: u32,
        total_bytes: u64,
        element_bytes: u64,
        op: Option<ReduceOp>,
    ) -> bool {
        let refused = (collective, placement) == (Collective::AllToAll, Placement::In)
            && !self.header.is_rccl_dialect();
        (collective, ranks) == (self.collective(), self.ranks())
            && self.supports(placement)
            && !refused
            && self.root.is_none_or(|own| own == root)
            && self.bounds.contains(total_bytes)
            && self.divides(total_bytes, element_bytes)
            && !matches!(op, Some(ReduceOp::Avg | ReduceOp::PreMulSum))
    }

    fn divides(&self, total_bytes: u64, element_bytes: u64) -> bool {
        total_bytes.is_multiple_of(element_bytes * u64::from(self.header.chunks))
    }

    /// How a call differs from those that upstream would give to the file.
    pub fn caveats(&self, protocol: Protocol, total_bytes: u64, element_bytes: u64) -> Vec<String> {
        let mut caveats = Vec::new();
        if protocol != self.protocol() {
            caveats.push(format!("the file declares {}", spelling(&PROTOCOLS, self.protocol())));
        }
        if !self.bounds.contains(total_bytes) {
            caveats.push(format!("outside the file's sizes ({})", self.bounds));
        }
        if !self.divides(total_bytes, element_bytes) {
            let chunks = self.header.chunks;
            caveats.push(format!(
                "the count does not divide into {chunks} chunks so upstream would not select the file"
            ));
        }
        caveats
    }

    /// What a file that states no result leaves in a rank's output. Bytes that it does not define are left out.
    pub fn symbolic_output(
        &self,
        rank: u32,
        placement: Placement,
        block_bytes: u64,
        element_bytes: u64,
    ) -> Vec<OutputRange> {
        let chunks = self.under(placement).and_then(|under| under.outputs.get(rank as usize));
        let cut = Chunking::new(self.block_chunks(), block_bytes, element_bytes);
        let mut ranges = Vec::new();
        for (grid, length, is_tail) in
            [(cut.main(0, 0), cut.chunk_bytes, false), (cut.tail(), element_bytes, true)]
        {
            let exists = |index: u32| if is_tail { cut.in_tail(index) } else { length > 0 };
            for (terms, index) in chunks.into_iter().flatten().zip(0..) {
                if !terms.is_empty() && exists(index) && terms.iter().all(|term| exists(term.1)) {
                    let terms = terms.iter().map(|&(rank, index)| (rank, grid.offset(index)));
                    ranges.push((grid.offset(index)..grid.offset(index) + length, terms.collect()));
                }
            }
        }
        ranges
    }

    /// One rank's schedule: as many copies as `shape.channels` holds, each with a slice of every chunk.
    /// `zero_copy` says that all ranks can address each other's buffers.
    pub fn schedule(&self, shape: &Shape, zero_copy: bool) -> Result<Schedule> {
        let refuse = |cause: String| Err(Error::Unsupported(format!("the MSCCL file {} {cause}", self.name)));
        if (shape.collective, shape.ranks) != (self.collective(), self.ranks()) {
            return refuse(format!("is for {} on {} ranks", self.collective(), self.ranks()));
        }
        if let Some(root) = self.root.filter(|&root| root != shape.root) {
            return refuse(format!("is for root {root}"));
        }
        let Some(UnderPlacement { plan, direct_writes, .. }) = self.under(shape.placement) else {
            let other = if shape.placement == Placement::In { "out of" } else { "in" };
            return refuse(format!("only runs {other} place"));
        };
        let direct = zero_copy.then(|| direct_writes.get_or_init(|| DirectWrites::find(plan, shape.root)));
        let is_worthwhile =
            |direct: &&DirectWrites| !direct.needs_handshake || shape.block_bytes >= MIN_BYPASS_BYTES;
        plan.schedule(shape, direct.and_then(Option::as_ref).filter(is_worthwhile))
    }

    fn under(&self, placement: Placement) -> Option<&UnderPlacement> {
        self.placements.iter().find(|under| under.plan.memory.placement == placement)
    }
}

fn connections(document: &Document) -> u32 {
    let incoming = document.gpus.iter().map(|gpu| {
        let receivers = gpu.blocks.iter().filter(|block| block.steps.iter().any(|step| step.receives()));
        receivers.map(|block| (block.receive, block.channel)).unique().count() as u32
    });
    incoming.max().unwrap_or(0)
}

fn outputs(memory: &CellMap, values: &Values) -> Result<Outputs, String> {
    if memory.collective != Collective::Custom {
        return Ok(Vec::new());
    }
    let cells = |rank| {
        (0..memory.len(rank, BufferKind::Output))
            .map(move |index| memory.cell(rank, BufferKind::Output, index))
    };
    if (0..memory.ranks).flat_map(cells).map(|cell| u64::from(values.term_count(cell))).sum::<u64>()
        > MAX_CUSTOM_TERMS
    {
        return Err(format!(
            "its outputs sum more than {MAX_CUSTOM_TERMS} input chunks, too many to check a run"
        ));
    }
    Ok((0..memory.ranks).map(|rank| cells(rank).map(|cell| values.terms(memory, cell)).collect()).collect())
}
