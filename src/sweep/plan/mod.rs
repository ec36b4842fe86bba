//! A sweep's plan: its axes with their defaults, and its turns, in each of which candidates do the same work.

mod crossing;
mod estimate;
mod overrides;
mod split;
mod stored;
mod totals;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use collbench_comm::{Choice, Options};
use collbench_core::collective::names::counted;
use collbench_core::collective::{AlgorithmId, Backend, GemmShape, distinct, size};
use collbench_core::{Error, Result};
use collbench_run::{Buffers, Cell, Engine, Subcomm, SubcommShape, TraceMode};
use collbench_schedule::msccl::MscclFile;

use crossing::Work;
pub use totals::COPYING;

use super::engines::NEWER_NCCL;
use super::layout::Layout;
use super::request::Request;
use super::workload::CellWorkload;
use crate::engine::nccl::Feature;
pub use overrides::CellOverrides;
use overrides::OverridePlanner;
use totals::PlanTotals;

const MAX_SIZE_BYTES: u64 = 1 << 40;

pub struct Plan {
    /// With its defaults filled in, except for placements and roots, whose defaults depend on the algorithm.
    pub request: Request,
    pub backend: Backend,
    pub ranks: u32,
    pub nodes: u32,
    pub shared_gpu: bool,
    pub virtual_nodes: bool,
    pub cores_per_rank: Option<f64>,
    pub totals: PlanTotals,
    /// The communicators that run at once, split by split and round by round. A job that is not split has one of each.
    pub rounds: Vec<Vec<Arc<Subcomm>>>,
    /// What the user should hear before the sweep begins.
    pub notices: Vec<String>,
    /// The plan of each shape of communicator.
    shapes: BTreeMap<SubcommShape, Self>,
    planner: Arc<OverridePlanner>,
}

/// The groups that run at the same time: at least one, and in a job that is not split only one.
pub type Turn = Vec<CandidateGroup>;

/// Cells that do the same work in different ways.
#[derive(Clone)]
pub struct CandidateGroup {
    pub workload: CellWorkload,
    pub candidates: Vec<PlannedCell>,
    pub subcomm: Arc<Subcomm>,
}

impl CandidateGroup {
    /// The number of its cells that are not known to be skipped.
    fn running(&self) -> u32 {
        self.candidates.iter().filter(|planned| planned.skip.is_none()).count() as u32
    }
}

#[derive(Clone)]
pub struct PlannedCell {
    pub cell: Cell,
    /// Why it cannot run, if that is already known.
    pub skip: Option<String>,
    /// Whether that is because its NCCL is too old.
    pub needs_newer_nccl: bool,
    /// An NCCL cell that can run has one.
    pub overrides: Option<CellOverrides>,
}

impl Plan {
    pub fn new(request: Request, layout: &Layout) -> Result<Self> {
        let planner = Arc::new(OverridePlanner::new(&request, layout.colocation));
        let mut plan = Self::of_job(request, layout, &planner)?;
        plan.notices.extend(planner.notices(&plan.request));
        Ok(Self { totals: PlanTotals::of(&plan)?, ..plan })
    }

    pub(super) fn empty(
        request: Request,
        layout: &Layout,
        shape: SubcommShape,
        planner: &Arc<OverridePlanner>,
    ) -> Self {
        Self {
            request,
            backend: layout.backend,
            ranks: shape.ranks,
            nodes: shape.nodes,
            shared_gpu: layout.shared_gpu,
            virtual_nodes: layout.virtual_nodes,
            cores_per_rank: layout.cores_per_rank,
            totals: PlanTotals::default(),
            rounds: Vec::new(),
            notices: Vec::new(),
            shapes: BTreeMap::new(),
            planner: planner.clone(),
        }
    }

    /// The plan of one communicator, without its totals.
    pub(super) fn of_shape(
        request: Request,
        layout: &Layout,
        shape: SubcommShape,
        planner: &Arc<OverridePlanner>,
    ) -> Result<Self> {
        let mut plan = Self::empty(request, layout, shape, planner);
        plan.fill_defaults();
        plan.check().map(|()| plan)
    }

    /// A warning for each thing that an NCCL is too old for. It is an error if no cell is left.
    pub fn check_nccl_versions(&self) -> Result<Vec<String>> {
        let lacks = &self.totals.nccl_lacks;
        if let Some(lack) = lacks.keys().next().filter(|_| self.totals.most_candidates == 0) {
            return Err(Error::Unsupported(format!("no cell can run: {lack}. {NEWER_NCCL}")));
        }
        let warn = |(lack, &cells)| format!("skipping {}: {lack}. {NEWER_NCCL}", counted(cells, "cell"));
        Ok(lacks.iter().map(warn).collect())
    }

    pub fn round_numbers(&self) -> Range<usize> {
        0..self.rounds.len()
    }

    pub fn turns(&self) -> impl Iterator<Item = Turn> {
        self.round_numbers().flat_map(|round| self.turns_of(round))
    }

    pub fn turns_of(&self, round: usize) -> impl Iterator<Item = Turn> {
        let mut next = self.totals.first_cells[round];
        self.unnumbered_turns(round).map(move |turn| numbered(turn, &mut next))
    }

    fn unnumbered_turns(&self, round: usize) -> impl Iterator<Item = Turn> {
        self.works().map(move |work| self.turn(round, &work)).filter(|turn| !turn.is_empty())
    }

    pub fn cells(&self) -> impl Iterator<Item = PlannedCell> {
        self.turns().flatten().flat_map(|group| group.candidates)
    }

    /// The matrix product that runs beside each cell, if one does.
    pub fn gemm(&self) -> Option<GemmShape> {
        Some(self.request.method.overlap?.unwrap_or(GemmShape::default_for(self.backend)))
    }

    /// Whether a cell gets the third pass.
    pub fn is_traced(&self, planned: &PlannedCell) -> bool {
        let has_steps = |overrides: &CellOverrides| overrides.spec.library.version.has(Feature::STEP_TIMES);
        self.request.method.trace == TraceMode::Steps && planned.overrides.as_ref().is_none_or(has_steps)
    }

    /// The options with which the native engine runs a cell.
    pub fn options(&self, planned: &PlannedCell) -> Options {
        let algorithm = match (planned.cell.algorithm.built_in(), self.file(&planned.cell.algorithm)) {
            (Some(algorithm), _) => Choice::BuiltIn(algorithm),
            (_, Some(file)) => Choice::Msccl(file.clone()),
            // The baseline is what the engine does without the swept files.
            _ => Choice::Auto(Vec::new()),
        };
        let Cell { protocol, channels, threads, .. } = planned.cell;
        let (zero_copy, registered) =
            (self.request.method.zero_copy, planned.cell.buffers == Buffers::Registered);
        Options { algorithm, protocol, channels, threads, zero_copy, registered, traced: false }
    }

    /// The table of axes has the defaults that do not depend on the machine or the files.
    fn fill_defaults(&mut self) {
        let (request, ranks) = (&mut self.request, self.ranks);
        let (has_no_algorithm, grid) =
            (request.algorithm_set.is_some() && request.grid.algorithm.is_empty(), &mut request.grid);
        let has_separate_gpus = self.backend == Backend::Cuda && !self.shared_gpu;
        let asked_channels = Vec::from_iter(grid.channels.iter().flatten().copied());
        if grid.collective.is_empty() {
            grid.collective
                .extend(request.files.iter().filter(|file| file.ranks() == ranks).map(MscclFile::collective));
        }
        if grid.bytes.is_empty() {
            let largest = if has_separate_gpus {
                30
            } else if self.backend == Backend::Cuda {
                26
            } else {
                22
            };
            let doubling = || (10..=largest).map(|shift| 1 << shift).collect();
            grid.bytes = request.method.matrix.own_size().map_or_else(doubling, |size| vec![size]);
        }
        if grid.channels.is_empty() && has_separate_gpus {
            grid.channels.extend([1, 2, 4, 8, 16, 32].map(Some));
        }
        grid.env = request.variables.combinations();
        grid.fill_defaults();
        grid.bytes.sort_unstable();
        if has_no_algorithm {
            grid.algorithm.clear();
        }

        let collectives = &request.grid.collective;
        request.files.retain(|file| {
            let fits = file.ranks() == ranks && collectives.contains(&file.collective());
            let (name, collective) = (file.name(), file.collective());
            self.notices
                .extend((!fits).then(|| {
                    format!("{name} is left out: it is for {collective} on {} ranks", file.ranks())
                }));
            fits
        });
        let request = &self.request;
        for file in &request.files {
            let misfits = asked_channels.iter().filter(|asked| !asked.is_multiple_of(file.channels()));
            let misfits = Vec::from_iter(misfits.map(u32::to_string)).join(",");
            let counts = self.channels(&AlgorithmId::Msccl(file.name().into()));
            let counts =
                Vec::from_iter(counts.iter().map(|count| count.unwrap_or(file.channels()).to_string()));
            self.notices.extend((!misfits.is_empty()).then(|| {
                let (name, own, counts) = (file.name(), file.channels(), distinct(counts).join(","));
                format!("{name} needs {own} channels or a multiple, so it runs on {counts}, and not on the {misfits} asked for")
            }));
        }
        if ranks == 1 {
            self.notices.push("with one rank, this sweep measures no communication".into());
        }
    }

    fn check(&self) -> Result<()> {
        let (request, ranks) = (&self.request, self.ranks);
        if let Some(root) = request.grid.root.iter().flatten().find(|&&root| root >= ranks) {
            return Err(Error::invalid("--roots", format!("{root} is outside 0 to {}", ranks - 1)));
        }
        if let Some(&bytes) = request.grid.bytes.iter().find(|&&bytes| bytes > MAX_SIZE_BYTES) {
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
        self.check_crossing()?;
        request.planted.slowdown.check(ranks)?;
        request.method.matrix.check(ranks)
    }

    pub(super) fn check_engines(&self) -> Result<()> {
        if !self.request.variables.is_empty() && !self.request.grid.engine.contains(&Engine::Nccl) {
            return Err(Error::invalid(
                "--env",
                "it is for NCCL, which this sweep does not run. Give --engine nccl",
            ));
        }
        let hint = match self.request.machine.transport {
            Some(_) => ". NCCL has NCCL_P2P_DISABLE and NCCL_SHM_DISABLE",
            None => "",
        };
        match self.request.native_flag().filter(|_| self.request.grid.engine.contains(&Engine::Nccl)) {
            Some(flag) => Err(Error::invalid(flag, format!("it steers only the native engine{hint}"))),
            None => Ok(()),
        }
    }
}

/// Numbers a turn's cells from `next` on.
pub(super) fn numbered(mut turn: Turn, next: &mut u32) -> Turn {
    for planned in turn.iter_mut().flat_map(|group| &mut group.candidates) {
        planned.cell.number = *next;
        *next += 1;
    }
    turn
}
