//! Crosses the axes into cells, and groups the cells that are rivals at one size.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::divided::{Slot, Team};
use super::steering::{Helm, Steering};
use super::workload::Workload;
use super::{Contender, Layout, Request, TraceMode};
use crate::collective::{
    Algorithm, Backend, Collective, DataType, Placement, ProductShape, Protocol, ReduceOp, size,
};
use crate::comm::{Choice, Options};
use crate::engine::nccl::{Feature, Library};
use crate::error::{Error, Result};
use crate::run::{Buffers, Cell, Engine, Launch, Split};
use crate::schedule::msccl::MscclFile;

const MAX_CELLS: usize = 1_000_000;
/// Every all-to-all-v holds the size of each pair's block.
const MAX_BLOCK_SIZES: u64 = 1 << 26;
const MAX_SIZE_BYTES: u64 = 1 << 40;

pub struct Plan {
    /// With its defaults filled in, except for placements and roots, whose defaults depend on the contender.
    pub request: Request,
    pub backend: Backend,
    pub ranks: u32,
    pub nodes: u32,
    pub shared_gpu: bool,
    pub virtual_nodes: bool,
    pub groups: Vec<Group>,
    /// The communicators that run at once, split by split and round by round. Empty if the job is one communicator.
    pub rounds: Vec<Vec<Arc<Team>>>,
    /// What the user should hear before the sweep begins.
    pub notices: Vec<String>,
}

/// Cells that do the same work in different ways.
pub struct Group {
    pub workload: Workload,
    /// The size that was asked for, which the workload has rounded.
    pub size: u64,
    pub rivals: Vec<Planned>,
    /// Only in a job that is split.
    pub slot: Option<Slot>,
}

#[derive(Clone)]
pub struct Planned {
    pub cell: Cell,
    pub contender: Contender,
    /// Why it cannot run, if that is already known.
    pub skip: Option<String>,
    /// An NCCL cell that can run has one.
    pub steering: Option<Steering>,
}

/// The size of a communicator.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub ranks: u32,
    pub nodes: u32,
}

impl Shape {
    /// That of the whole job.
    pub fn of(layout: &Layout) -> Self {
        Self { ranks: layout.ranks.len() as u32, nodes: layout.nodes }
    }
}

impl Plan {
    pub fn new(request: Request, layout: &Layout) -> Result<Self> {
        let mut helm = Helm::new(request.settings.clone(), layout.seating);
        let mut plan = match request.is_split() {
            true => Self::divided(request, layout, &mut helm)?,
            false => Self::of_shape(request, layout, Shape::of(layout), &mut helm)?,
        };
        plan.notices.extend(helm.notices(&plan.request));
        Ok(plan)
    }

    pub(super) fn empty(request: Request, layout: &Layout, Shape { ranks, nodes }: Shape) -> Self {
        let &Layout { backend, shared_gpu, virtual_nodes, .. } = layout;
        let (groups, rounds, notices) = Default::default();
        Self { request, backend, ranks, nodes, shared_gpu, virtual_nodes, groups, rounds, notices }
    }

    /// The plan of one communicator.
    pub(super) fn of_shape(request: Request, layout: &Layout, shape: Shape, helm: &mut Helm) -> Result<Self> {
        let mut plan = Self::empty(request, layout, shape);
        plan.fill_defaults();
        plan.check()?;
        let mut cells = 0;
        for (size, workload) in plan.workloads()? {
            for &launch in &plan.request.launches {
                let rivals = plan.rivals(&workload, launch, cells as u32, helm);
                cells += rivals.len();
                Self::check_length(cells)?;
                if !rivals.is_empty() {
                    plan.groups.push(Group { workload: workload.clone(), size, rivals, slot: None });
                }
            }
        }
        Ok(plan)
    }

    pub(super) fn check_length(cells: usize) -> Result<()> {
        match cells {
            0..=MAX_CELLS => Ok(()),
            _ => Err(Error::Invalid(format!("the axes cross into more than {MAX_CELLS} cells"))),
        }
    }

    pub fn cells(&self) -> impl Iterator<Item = &Planned> {
        self.groups.iter().flat_map(|group| &group.rivals)
    }

    /// The room that a rank needs for the buffers of the largest cell.
    pub fn memory_per_rank(&self) -> u64 {
        self.groups.iter().map(|group| group.workload.arena_bytes()).max().unwrap_or(0)
    }

    /// The matrix product that runs beside each cell, if one does.
    pub fn product(&self) -> Option<ProductShape> {
        Some(self.request.overlap?.unwrap_or(ProductShape::default_for(self.backend)))
    }

    /// Whether a cell gets the third pass.
    pub fn is_traced(&self, planned: &Planned) -> bool {
        let has_steps = |steering: &Steering| steering.profile.library.version.has(Feature::STEP_TIMES);
        self.request.trace == TraceMode::Steps && planned.steering.as_ref().is_none_or(has_steps)
    }

    /// Whether the native engine has a cell to run.
    pub fn needs_native(&self) -> bool {
        self.cells().any(|planned| planned.cell.engine == Engine::Native && planned.skip.is_none())
    }

    /// How many times a rank needs that room: once for the native engine, and once in each of NCCL's workers.
    pub fn arenas(&self) -> u64 {
        let steerings = self.cells().filter_map(|planned| planned.steering.as_ref());
        let profiles: HashSet<_> = steerings.map(|steering| Arc::as_ptr(&steering.profile)).collect();
        profiles.len() as u64 + u64::from(self.needs_native())
    }

    /// A rough guess at how long a group takes: a fixed cost for each cell, and a dozen operations.
    pub fn expected_time(&self, group: &Group) -> Duration {
        let (workload, ranks) = (&group.workload, f64::from(self.ranks));
        let bytes_per_second = match self.backend {
            Backend::Cpu => 2e9 / ranks,
            _ if self.nodes > 1 => 1e9,
            _ => 20e9,
        };
        let operations = Duration::from_secs_f64(
            12.0 * workload.bytes() as f64 * f64::from(workload.aggregate) / bytes_per_second,
        );
        let running = group.rivals.iter().filter(|planned| planned.skip.is_none()).count() as u32;
        let passes = if self.request.overlap.is_some() { 3 } else { 1 };
        (self.request.cell_time + operations).saturating_mul(passes * running)
    }

    /// The options with which the native engine runs a cell.
    pub fn options(&self, planned: &Planned) -> Options {
        let algorithm = match &planned.contender {
            Contender::Auto | Contender::NcclOnly(_) => Choice::Auto(self.request.files.clone()),
            Contender::BuiltIn(algorithm) => Choice::BuiltIn(*algorithm),
            Contender::File(file) => Choice::Msccl(file.clone()),
        };
        let Cell { protocol, channels, threads, .. } = planned.cell;
        let (zero_copy, registered) = (self.request.zero_copy, planned.cell.buffers == Buffers::Registered);
        Options { algorithm, protocol, channels, threads, zero_copy, registered, traced: false }
    }

    /// The resolved plan, for `run.json`. Its keys are the flags' names.
    pub fn describe(&self) -> serde_json::Value {
        let request = &self.request;
        let or_auto = |values: &[Option<u32>]| {
            Vec::from_iter(values.iter().map(|value| value.map_or(json!("auto"), |value| json!(value))))
        };
        json!({
            "engine": request.engines, "buffers": request.buffers,
            "nccl-lib": Vec::from_iter(request.nccl_libraries.iter().map(|library| library.path.to_string_lossy())),
            "backend": self.backend, "ranks": self.ranks, "virtual-nodes": request.virtual_nodes,
            "nodes": self.nodes, "transport": request.transport,
            "msccl": serde_json::Map::from_iter(request.files.iter().map(|file| (file.name().into(), json!(format!("{:08x}", file.checksum()))))),
            "msccl-paths": Vec::from_iter(request.files.iter().map(|file| file.path().to_string_lossy())),
            "split": request.is_split().then_some(&request.splits),
            "rounds": self.rounds.iter().filter_map(|teams| Some(teams[0].venue.round? + 1)).max(),
            "tune": request.tune.then_some(true),
            "collectives": request.collectives, "sizes": request.sizes,
            "algorithms": Vec::from_iter(self.contenders().map(|contender| contender.name())),
            "protocols": Vec::from_iter(request.protocols.iter().map(|protocol| protocol.map_or("auto", Protocol::name))),
            "channels": or_auto(&request.channels), "threads": or_auto(&request.threads), "aggregate": request.aggregates,
            "dtypes": request.dtypes, "ops": request.ops, "placements": self.placements(), "roots": self.roots(),
            "launch": request.launches, "alltoallv": request.matrix, "zero-copy": request.zero_copy, "unalign": request.unalign,
            "cell-time": humantime::format_duration(request.cell_time).to_string(),
            "timeout": humantime::format_duration(request.timeout).to_string(),
            "trace": request.trace, "shuffle": request.shuffle, "plant-fault": request.fault,
            "planted-slowdown": request.slowdown.describe(), "overlap": self.product(),
        })
    }

    fn fill_defaults(&mut self) {
        fn fill<T: PartialEq + Clone>(axis: &mut Vec<T>, default: impl IntoIterator<Item = T>) {
            *axis =
                distinct(if axis.is_empty() { default.into_iter().collect() } else { std::mem::take(axis) });
        }
        let (request, ranks) = (&mut self.request, self.ranks);
        let own_files = request.files.iter().filter(|file| file.ranks() == ranks);
        fill(&mut request.collectives, own_files.map(MscclFile::collective));
        fill(&mut request.collectives, [Collective::AllReduce]);
        let largest = if self.backend == Backend::Cpu {
            22
        } else if self.shared_gpu {
            26
        } else {
            30
        };
        if request.sizes.is_empty() {
            request.sizes = request
                .matrix
                .own_size()
                .map_or_else(|| (10..=largest).map(|shift| 1 << shift).collect(), |size| vec![size]);
        }
        request.sizes.sort_unstable();
        request.sizes.dedup();
        fill(&mut request.protocols, Protocol::ALL.iter().copied().map(Some));
        let most_channels = if self.backend == Backend::Cuda && !self.shared_gpu { 5 } else { 2 };
        fill(&mut request.channels, (0..=most_channels).map(|shift| Some(1 << shift)));
        fill(&mut request.threads, [None]);
        fill(&mut request.aggregates, [1]);
        fill(&mut request.dtypes, [DataType::F32]);
        fill(&mut request.ops, [ReduceOp::Sum]);
        fill(&mut request.launches, [Launch::Eager]);
        fill(&mut request.engines, [Engine::Native]);
        fill(&mut request.buffers, [Buffers::Plain]);
        request.algorithms.get_or_insert(vec![Contender::Auto, Contender::BuiltIn(Algorithm::Ring)]);

        let collectives = &request.collectives;
        request.files.retain(|file| {
            let fits = file.ranks() == ranks && collectives.contains(&file.collective());
            let (name, collective) = (file.name(), file.collective());
            self.notices
                .extend((!fits).then(|| {
                    format!("{name} is left out: it is for {collective} on {} ranks", file.ranks())
                }));
            fits
        });
        if self.shared_gpu && request.launches.contains(&Launch::Eager) {
            let notice = "on a shared GPU, eager launches add microseconds that vary between runs; --launch graph avoids that";
            self.notices.push(notice.into());
        }
        if ranks == 1 {
            self.notices.push("with one rank, this sweep measures no communication".into());
        }
    }

    fn check(&self) -> Result<()> {
        let (request, ranks) = (&self.request, self.ranks);
        if let Some(root) = request.roots.iter().flatten().find(|&&root| root >= ranks) {
            return Err(Error::invalid("--roots", format!("{root} is outside 0 to {}", ranks - 1)));
        }
        if let Some(&bytes) = request.sizes.iter().find(|&&bytes| bytes > MAX_SIZE_BYTES) {
            return Err(Error::invalid(
                "--sizes",
                format!("{} is over the limit of {}", size::format(bytes), size::format(MAX_SIZE_BYTES)),
            ));
        }
        let names: Vec<&str> = request.files.iter().map(MscclFile::name).collect();
        if let Some((_, name)) = names.iter().enumerate().find(|(at, name)| names[..*at].contains(name)) {
            return Err(Error::invalid(
                "--msccl",
                format!("two files are called {name}, so their rows could not be told apart"),
            ));
        }
        self.check_engines()?;
        request.slowdown.check(ranks)?;
        request.matrix.check(ranks)
    }

    pub(super) fn check_engines(&self) -> Result<()> {
        let request = &self.request;
        if request.slowdown.describe().is_some() && request.engines.contains(&Engine::Nccl) {
            return Err(Error::Invalid("only the native engine can be given a slow rank or link".into()));
        }
        if request.transport.is_some() && request.engines.contains(&Engine::Nccl) {
            let cause = "it steers only the native engine. NCCL has NCCL_P2P_DISABLE and NCCL_SHM_DISABLE";
            return Err(Error::invalid("--transport", cause));
        }
        Ok(())
    }

    /// Each engine with each kind of buffer. NCCL counts once for each of its libraries.
    fn runners(&self) -> Vec<(Option<&Library>, Buffers)> {
        let request = &self.request;
        let libraries = request.engines.iter().flat_map(|engine| match engine {
            Engine::Native => vec![None],
            Engine::Nccl => request.nccl_libraries.iter().map(Some).collect(),
        });
        libraries.flat_map(|library| request.buffers.iter().map(move |&buffers| (library, buffers))).collect()
    }

    fn contenders(&self) -> impl Iterator<Item = Contender> {
        let request = &self.request;
        request.algorithms.iter().flatten().cloned().chain(request.files.iter().cloned().map(Contender::File))
    }

    fn placements(&self) -> Vec<Placement> {
        let given = &self.request.placements;
        distinct(if given.is_empty() {
            self.contenders().map(|each| each.default_placement()).collect()
        } else {
            given.clone()
        })
    }

    fn roots(&self) -> Vec<u32> {
        let given =
            self.request.roots.iter().flat_map(|root| root.map_or(0..self.ranks, |root| root..root + 1));
        let defaults =
            self.contenders().filter(|_| self.request.roots.is_empty()).map(|each| each.default_root());
        distinct(given.chain(defaults).collect())
    }

    /// Each with the size that it stands for.
    fn workloads(&self) -> Result<Vec<(u64, Workload)>> {
        self.check_matrices()?;
        let request = &self.request;
        let mut workloads = Vec::new();
        for &collective in &request.collectives {
            let ops = if collective.reduces() {
                request.ops.iter().copied().map(Some).collect()
            } else {
                vec![None]
            };
            let roots =
                if collective.has_root() { self.roots().into_iter().map(Some).collect() } else { vec![None] };
            for ((&dtype, &op), &root) in
                cross(&request.dtypes, &ops).flat_map(|pair| roots.iter().map(move |root| (pair, root)))
            {
                for (&placement, &aggregate) in cross(&self.placements(), &request.aggregates) {
                    let first = workloads.len();
                    for &size in &request.sizes {
                        let count = collective.count_for_size(size, dtype, self.ranks);
                        let matrix = (collective == Collective::AllToAllV)
                            .then(|| request.matrix.counts(self.ranks, size, dtype));
                        let (ranks, unalign) = (self.ranks, request.unalign);
                        let workload = Workload {
                            collective,
                            dtype,
                            op,
                            root,
                            placement,
                            aggregate,
                            ranks,
                            count,
                            matrix,
                            unalign,
                        };
                        // Sizes that round to the same work would be the same cell twice.
                        if workloads[first..]
                            .last()
                            .is_none_or(|(_, last): &(_, Workload)| last.bytes() != workload.bytes())
                        {
                            workloads.push((size, workload));
                        }
                        Self::check_length(workloads.len())?;
                    }
                }
            }
        }
        Ok(workloads)
    }

    fn check_matrices(&self) -> Result<()> {
        let Request { collectives, dtypes, aggregates, sizes, .. } = &self.request;
        let axes = [dtypes.len(), self.placements().len(), aggregates.len(), sizes.len()];
        let block_sizes =
            axes.iter().fold(u64::from(self.ranks).pow(2), |all, &axis| all.saturating_mul(axis as u64));
        match collectives.contains(&Collective::AllToAllV) && block_sizes > MAX_BLOCK_SIZES {
            true => Err(Error::invalid(
                "--sizes",
                format!("the all-to-all-v has more than {MAX_BLOCK_SIZES} block sizes"),
            )),
            false => Ok(()),
        }
    }

    fn rivals(
        &self,
        workload: &Workload,
        launch: Launch,
        first_number: u32,
        helm: &mut Helm,
    ) -> Vec<Planned> {
        let request = &self.request;
        let contenders: Vec<_> = self.contenders().filter(|each| self.takes_part(each, workload)).collect();
        let mut rivals = Vec::new();
        for (&(library, buffers), contender) in cross(&self.runners(), &contenders) {
            // A file is for the native engine, and NCCL only stands beside it.
            if library.is_some() && matches!(contender, Contender::File(_)) && request.engines.len() > 1 {
                continue;
            }
            let protocols =
                if matches!(contender, Contender::Auto) { &[None][..] } else { &request.protocols };
            for (&protocol, &channels) in cross(protocols, &contender.channels(&request.channels)) {
                for &threads in &request.threads {
                    let cell = Cell {
                        number: first_number + rivals.len() as u32,
                        engine: if library.is_some() { Engine::Nccl } else { Engine::Native },
                        nccl_version: library.map(|library| library.version.to_string()),
                        algorithm: contender.name(),
                        protocol,
                        channels,
                        threads,
                        buffers,
                        ..self.plain_cell(workload, launch)
                    };
                    let steered = match obstacle(&cell, contender) {
                        Some(reason) => Err(reason),
                        None => library.map(|library| helm.steer(&cell, contender, library)).transpose(),
                    };
                    let (steering, skip) =
                        steered.map_or_else(|reason| (None, Some(reason)), |steering| (steering, None));
                    rivals.push(Planned { cell, contender: contender.clone(), skip, steering });
                }
            }
        }
        rivals
    }

    /// What the rivals at a workload have in common.
    fn plain_cell(&self, workload: &Workload, launch: Launch) -> Cell {
        let Workload { collective, dtype, op, root, placement, aggregate, ranks, .. } = *workload;
        let has_own_counts = workload.matrix.is_some() && self.request.matrix.own_size().is_some();
        Cell {
            number: 0,
            engine: Engine::Native,
            backend: self.backend,
            algorithm: Contender::Auto.name(),
            protocol: None,
            channels: None,
            threads: None,
            buffers: Buffers::Plain,
            nccl_version: None,
            split: Split::None,
            group: 0,
            nodes: self.nodes,
            bytes: workload.bytes(),
            count: if has_own_counts { 0 } else { workload.count },
            collective,
            aggregate,
            ranks,
            dtype,
            op,
            root,
            placement,
            launch,
        }
    }

    /// Whether a contender gets a row. It gets one for whatever was asked for by name, even if that is a skip.
    fn takes_part(&self, contender: &Contender, workload: &Workload) -> bool {
        !matches!(contender, Contender::File(file) if file.collective() != workload.collective)
            && (!self.request.placements.is_empty() || workload.placement == contender.default_placement())
            && (!self.request.roots.is_empty()
                || workload.root.is_none_or(|root| root == contender.default_root()))
    }
}

impl Contender {
    fn default_placement(&self) -> Placement {
        if matches!(self, Self::File(file) if !file.supports(Placement::Out)) {
            Placement::In
        } else {
            Placement::Out
        }
    }

    fn default_root(&self) -> u32 {
        if let Self::File(file) = self { file.root().unwrap_or(0) } else { 0 }
    }

    /// Its values of the channel axis.
    fn channels(&self, requested: &[Option<u32>]) -> Vec<Option<u32>> {
        match self {
            Self::Auto => distinct([None].into_iter().chain(requested.iter().copied()).collect()),
            Self::BuiltIn(_) | Self::NcclOnly(_) => requested.to_vec(),
            Self::File(file) => {
                let fits = |channels: &Option<u32>| {
                    channels.is_none_or(|channels| channels.is_multiple_of(file.channels()))
                };
                let multiples: Vec<_> = requested.iter().copied().filter(fits).collect();
                if multiples.is_empty() { vec![Some(file.channels())] } else { multiples }
            }
        }
    }
}

/// Why a cell cannot run, as far as the plan can tell.
fn obstacle(cell: &Cell, contender: &Contender) -> Option<String> {
    let pairwise = matches!(cell.collective, Collective::SendRecv | Collective::AllToAllV);
    match contender {
        _ if pairwise && cell.placement == Placement::In => {
            Some(format!("{} cannot run in place", cell.collective))
        }
        _ if cell.engine == Engine::Nccl => None,
        _ if cell.buffers == Buffers::Symmetric => {
            Some(format!("the native engine has no {} buffers", cell.buffers))
        }
        Contender::NcclOnly(algorithm) => Some(format!("only NCCL has {algorithm}")),
        Contender::BuiltIn(algorithm) => algorithm.refusal(cell.collective, cell.protocol, cell.nodes),
        Contender::File(file) if !file.supports(cell.placement) => Some(format!(
            "the file does not run {} place",
            if cell.placement == Placement::In { "in" } else { "out of" }
        )),
        Contender::File(file) => file
            .root()
            .filter(|&root| Some(root) != cell.root)
            .map(|root| format!("the file's root is {root}")),
        Contender::Auto => None,
    }
}

fn cross<'a, A, B>(first: &'a [A], second: &'a [B]) -> impl Iterator<Item = (&'a A, &'a B)> {
    first.iter().flat_map(move |a| second.iter().map(move |b| (a, b)))
}

/// Drops repeats, and keeps the order.
pub(super) fn distinct<T: PartialEq>(values: Vec<T>) -> Vec<T> {
    values.into_iter().fold(Vec::new(), |mut kept, value| {
        if !kept.contains(&value) {
            kept.push(value);
        }
        kept
    })
}
