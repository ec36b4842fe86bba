//! An MSCCL file as it is written, and the places in it that a fault can name.

use std::fmt;
use std::path::Path;

use collbench_core::collective::{Collective, Placement, Protocol};

use crate::BufferKind;
use crate::verify::{FaultKind, Faults};

pub const PROTOCOLS: [(&str, Protocol); 3] =
    [("Simple", Protocol::Simple), ("LL", Protocol::Ll), ("LL128", Protocol::Ll128)];
pub const BUFFERS: [(&str, BufferKind); 3] =
    [("i", BufferKind::Input), ("o", BufferKind::Output), ("s", BufferKind::Scratch)];
pub const COLLECTIVES: [(&str, Collective); 13] = [
    ("allreduce", Collective::AllReduce),
    ("allgather", Collective::AllGather),
    ("reducescatter", Collective::ReduceScatter),
    ("reduce_scatter", Collective::ReduceScatter),
    ("alltoall", Collective::AllToAll),
    ("broadcast", Collective::Broadcast),
    ("reduce", Collective::Reduce),
    ("gather", Collective::Gather),
    ("scatter", Collective::Scatter),
    ("custom", Collective::Custom),
    ("send", Collective::Custom),
    ("recv", Collective::Custom),
    ("alltoallv", Collective::Custom),
];
pub const ACTIONS: [(&str, Action); 9] = [
    ("s", Action::Send),
    ("r", Action::Receive),
    ("rcs", Action::ReceiveCopySend),
    ("rrs", Action::ReceiveReduceSend),
    ("rrc", Action::ReceiveReduceCopy),
    ("rrcs", Action::ReceiveReduceCopySend),
    ("cpy", Action::Copy),
    ("re", Action::Reduce),
    ("nop", Action::Nop),
];

/// How the format spells a value of one of the tables above.
pub fn spelling<T: PartialEq>(table: &[(&'static str, T)], value: T) -> &'static str {
    table.iter().find(|(_, each)| *each == value).map_or("?", |(name, _)| name)
}

#[derive(Clone, Debug)]
pub struct Document {
    pub header: Header,
    pub gpus: Vec<Gpu>,
}

/// The attributes of `algo`.
#[derive(Clone, Debug)]
pub struct Header {
    pub line: u32,
    pub has_name: bool,
    pub protocol: Protocol,
    pub ranks: u32,
    pub channels: u32,
    /// The chunks of the larger of input and output.
    pub chunks: u32,
    pub collective: Collective,
    pub collective_name: &'static str,
    pub in_place: bool,
    pub out_of_place: Option<bool>,
    pub min_bytes: Option<u64>,
    pub max_bytes: Option<u64>,
    pub threads: Option<u32>,
    pub quirks: Quirks,
}

/// The first lines with spellings that are clear to us, and that the runtimes read otherwise.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quirks {
    /// A number such as `010`.
    pub octal_line: Option<u32>,
    /// A name such as `<GPU>` or `proto="ll"`.
    pub other_case_line: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Gpu {
    pub line: u32,
    pub id: i32,
    /// The declared chunks of each [`BufferKind`].
    pub chunks: [u32; 3],
    pub blocks: Vec<Block>,
}

#[derive(Clone, Debug)]
pub struct Block {
    pub line: u32,
    pub id: i32,
    /// The peers, or -1.
    pub send: i32,
    pub receive: i32,
    pub channel: i32,
    pub steps: Vec<Instruction>,
}

/// A `step` element.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub line: u32,
    pub number: i32,
    pub action: Action,
    pub source: Address,
    pub destination: Address,
    /// 0 for a `nop`.
    pub count: u32,
    /// The (block, step) to wait for.
    pub dependency: Option<(i32, i32)>,
    pub signals: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub buffer: BufferKind,
    pub offset: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Send,
    Receive,
    ReceiveCopySend,
    ReceiveReduceSend,
    ReceiveReduceCopy,
    ReceiveReduceCopySend,
    Copy,
    Reduce,
    Nop,
}

/// A place in a file, as far as it is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct FileLocation {
    pub line: u32,
    pub gpu: Option<i32>,
    pub block: Option<i32>,
    pub step: Option<i32>,
}

/// A fault of a file.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct FileFault {
    pub kind: FaultKind,
    pub message: String,
    #[serde(flatten)]
    pub site: FileLocation,
    /// The other steps of a race, a mismatch or a cycle.
    pub related: Vec<FileLocation>,
}

impl Header {
    pub fn supports(&self, placement: Placement) -> bool {
        match placement {
            Placement::In => self.in_place,
            Placement::Out => self.out_of_place.unwrap_or(!self.in_place),
        }
    }

    pub fn placements(&self) -> impl Iterator<Item = Placement> {
        Placement::ALL.iter().copied().filter(|&placement| self.supports(placement))
    }

    /// The chunks of one block, which is the API's count.
    pub fn block_chunks(&self) -> u32 {
        self.chunks / self.collective.most_blocks(self.ranks) as u32
    }

    /// Whether it has the attributes that RCCL requires, and so takes RCCL's meaning of `maxBytes`.
    pub fn is_rccl_dialect(&self) -> bool {
        self.out_of_place.is_some() && self.min_bytes.is_some() && self.max_bytes.is_some()
    }
}

impl Document {
    /// Every block with its GPU, in the order in which the verifier numbers their steps.
    pub fn blocks(&self) -> impl Iterator<Item = (&Gpu, &Block)> {
        self.gpus.iter().flat_map(|gpu| gpu.blocks.iter().map(move |block| (gpu, block)))
    }

    pub fn steps(&self) -> impl Iterator<Item = &Instruction> {
        self.blocks().flat_map(|(_, block)| &block.steps)
    }
}

impl Gpu {
    pub fn step(&self, block: i32, number: i32) -> Option<&Instruction> {
        self.blocks.get(usize::try_from(block).ok()?)?.steps.get(usize::try_from(number).ok()?)
    }

    pub fn site(&self) -> FileLocation {
        FileLocation { gpu: Some(self.id), ..FileLocation::line(self.line) }
    }

    pub fn block_site(&self, block: &Block) -> FileLocation {
        FileLocation { line: block.line, block: Some(block.id), ..self.site() }
    }

    pub fn step_site(&self, block: &Block, step: &Instruction) -> FileLocation {
        FileLocation { line: step.line, step: Some(step.number), ..self.block_site(block) }
    }

    /// The scratch chunks up to the last that a step uses. The bounds must have been checked.
    pub fn scratch_used(&self) -> u32 {
        let steps = self.blocks.iter().flat_map(|block| &block.steps);
        let ends = steps.flat_map(|step| {
            let scratch = step.addresses().filter(|address| address.buffer == BufferKind::Scratch);
            scratch.map(|address| address.offset as u32 + step.count)
        });
        ends.max().unwrap_or(0)
    }
}

impl Instruction {
    pub fn receives(&self) -> bool {
        !matches!(self.action, Action::Send | Action::Copy | Action::Reduce | Action::Nop)
    }

    pub fn sends(&self) -> bool {
        use Action::{ReceiveCopySend, ReceiveReduceCopySend, ReceiveReduceSend, Send};
        matches!(self.action, Send | ReceiveCopySend | ReceiveReduceSend | ReceiveReduceCopySend)
    }

    /// The memory that it reduces, in order.
    pub fn reads(&self) -> impl Iterator<Item = Address> + use<> {
        let reads_source = !matches!(self.action, Action::Receive | Action::ReceiveCopySend | Action::Nop);
        let accumulator = (self.action == Action::Reduce).then_some(self.destination);
        accumulator.into_iter().chain(reads_source.then_some(self.source))
    }

    pub fn writes(&self) -> Option<Address> {
        (!matches!(self.action, Action::Send | Action::ReceiveReduceSend | Action::Nop))
            .then_some(self.destination)
    }

    /// The operands that it uses, each once.
    pub fn addresses(&self) -> impl Iterator<Item = Address> + use<> {
        self.reads().chain(self.writes().filter(|_| self.action != Action::Reduce))
    }
}

impl FileLocation {
    pub fn line(line: u32) -> Self {
        Self { line, ..Self::default() }
    }

    /// `cause`, after the GPU, block and step if there are any.
    pub fn introduce(&self, cause: impl fmt::Display) -> String {
        if self.gpu.is_some() { format!("{self}: {cause}") } else { cause.to_string() }
    }
}

impl Faults<FileFault> {
    pub fn at(&mut self, kind: FaultKind, site: FileLocation, cause: impl fmt::Display) {
        self.add(kind, || FileFault { kind, message: site.introduce(cause), site, related: Vec::new() });
    }

    /// The faults in the order of the checks, which puts causes before their effects.
    pub fn sorted(&self) -> Vec<FileFault> {
        let mut faults = self.kept().to_vec();
        faults.sort_by_key(|fault| fault.kind);
        faults
    }

    /// A line for each fault of the file at `path`, as compilers write them.
    pub fn lines(&self, path: &Path) -> Vec<String> {
        let path = path.display();
        let line =
            |fault: &FileFault| format!("{path}:{}: {}: {}", fault.site.line, fault.kind, fault.message);
        let unlisted = self.count() - self.kept().len();
        let rest = (unlisted > 0).then(|| format!("{path}: and {unlisted} more of these kinds"));
        self.sorted().iter().map(line).chain(rest).collect()
    }
}

impl fmt::Display for FileLocation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [("gpu", self.gpu), (" tb", self.block), (" step", self.step)];
        parts.iter().try_for_each(|(name, id)| id.map_or(Ok(()), |id| write!(formatter, "{name} {id}")))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}[{}]", spelling(&BUFFERS, self.buffer), self.offset)
    }
}
