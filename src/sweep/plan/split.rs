//! The plan of a whole job: each sub-communicator gets the cells of its shape, and all do the same work in each turn.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use collbench_comm::device::Device;
use collbench_core::collective::distinct;
use collbench_core::{Error, Result};
use collbench_run::{Cell, Nodes, Split, Subcomm, SubcommShape, TraceMode};
use collbench_schedule::Slowdown;

use super::overrides::OverridePlanner;
use super::{CandidateGroup, Plan, PlannedCell, Turn, Work};
use crate::sweep::layout::Layout;
use crate::sweep::missing::listed;
use crate::sweep::request::Request;
use crate::sweep::worker::mps;

/// A ring has a step for every pair of ranks, and process 0 holds all steps of an operation.
const MAX_TRACED_RANKS: usize = 1024;

impl Request {
    pub fn is_split(&self) -> bool {
        self.grid.split.iter().any(|&split| split != Split::None)
    }
}

impl Plan {
    pub(super) fn of_job(
        mut request: Request,
        layout: &Layout,
        planner: &Arc<OverridePlanner>,
    ) -> Result<Self> {
        if !request.is_split() {
            request.grid.split = vec![Split::None];
        }
        request.planted.slowdown.check(layout.ranks.len() as u32)?;
        if request.is_split() && request.method.overlap.is_some() && layout.shared_gpu {
            let cause = "with --split it needs a GPU for each rank, or every group would add a product to the same GPU";
            return Err(Error::invalid("--overlap", cause));
        }
        let drops_tracing = request.method.trace == TraceMode::Steps && layout.ranks.len() > MAX_TRACED_RANKS;
        if drops_tracing {
            request.method.trace = TraceMode::Off;
        }
        let (nodes, mut rounds) = (Nodes::of(&layout.ranks), Vec::new());
        let in_this_job = |subcomm| {
            let mut left = nodes.without_missing(subcomm, |rank| layout.job_rank(rank).is_some());
            // A job that is not split is itself the communicator.
            if !request.is_split() {
                left.ranks.sort_by_key(|&rank| layout.job_rank(rank));
            }
            Arc::new(left)
        };
        for &split in &request.grid.split {
            let subcomms = nodes.divide(split, request.machine.rounds)?.into_iter();
            rounds.extend(subcomms.map(|subcomms| Vec::from_iter(subcomms.into_iter().map(in_this_job))));
        }
        let plan_for = |request: &Request, subcomm: &Subcomm, shape| {
            // A slow rank is named by its number in the job, which a shape knows nothing of.
            let mut unslowed = request.clone();
            unslowed.planted.slowdown = Slowdown::default();
            Self::of_shape(unslowed, layout, shape, planner).map_err(|cause| match request.is_split() {
                true => Error::invalid(format!("--split {}", subcomm.split), cause),
                false => cause,
            })
        };
        let mut shapes: BTreeMap<SubcommShape, (Split, Self)> = BTreeMap::new();
        for subcomm in rounds.iter().flatten() {
            if let Entry::Vacant(entry) = shapes.entry(subcomm.planned_shape) {
                entry.insert((subcomm.split, plan_for(&request, subcomm, subcomm.planned_shape)?));
            }
        }
        let whole = SubcommShape { ranks: layout.ranks.len() as u32, nodes: layout.nodes };
        let mut plan = Self::empty(request, layout, whole, planner);
        plan.take_defaults(&Vec::from_iter(shapes.values()));
        plan.check_engines()?;
        plan.notices.extend(plan.notice_of_sharing(layout));
        plan.notices.extend(
            drops_tracing.then(|| format!("no steps are traced in a job of over {MAX_TRACED_RANKS} ranks")),
        );
        plan.shapes = shapes.into_iter().map(|(shape, (_, plan))| (shape, plan)).collect();
        // Only now, since the run's axes must stay as they were when it had all its nodes.
        for subcomm in rounds.iter().flatten().filter(|subcomm| subcomm.is_reduced()) {
            if let Entry::Vacant(entry) = plan.shapes.entry(subcomm.shape()) {
                entry.insert(plan_for(&plan.request, subcomm, subcomm.shape())?);
            }
        }
        plan.rounds = rounds;
        Ok(plan)
    }

    /// Takes the axes as the shapes' plans have filled them in, and what those have to say.
    fn take_defaults(&mut self, shapes: &[&(Split, Self)]) {
        let (mut files, planted) = (std::mem::take(&mut self.request.files), self.request.planted);
        let requests = || shapes.iter().map(|(_, plan)| &plan.request);
        files.retain(|file| requests().flat_map(|it| &it.files).any(|kept| kept.path() == file.path()));
        self.request = Request { files, planted, ..shapes[0].1.request.clone() };
        self.request.grid.collective = distinct(requests().flat_map(|it| it.grid.collective.clone()));
        let notices = shapes.iter().flat_map(|(split, plan)| {
            plan.notices.iter().map(move |notice| {
                let is_general = shapes.iter().all(|(_, other)| other.notices.contains(notice));
                if is_general { notice.clone() } else { format!("under --split {split}, {notice}") }
            })
        });
        self.notices = distinct(notices);
    }

    fn notice_of_sharing(&self, layout: &Layout) -> Option<String> {
        let notice = "each group has its own NCCL workers, and processes take turns on a GPU that they share, which \
                      adds milliseconds to every operation";
        let has_mps = || layout.devices.iter().filter_map(Device::ordinal).any(mps::is_running);
        (self.request.is_split()
            && layout.shared_gpu
            && !has_mps()
            && !self.request.nccl_libraries.is_empty())
        .then(|| notice.into())
    }

    /// The candidates of each sub-communicator of a round that has any for this work, not yet numbered.
    pub(super) fn turn(&self, round: usize, work: &Work) -> Turn {
        let mut by_shape = BTreeMap::new();
        let own_group = |subcomm: &Arc<Subcomm>| {
            let common = by_shape
                .entry(subcomm.planned_shape)
                .or_insert_with_key(|shape| self.shapes[shape].group(work, subcomm));
            let mut group = CandidateGroup { subcomm: subcomm.clone(), ..common.clone()? };
            if subcomm.is_reduced() {
                group.reduce(self.shapes[&subcomm.shape()].group(work, subcomm));
            }
            for PlannedCell { cell, .. } in &mut group.candidates {
                (cell.split, cell.group) = (subcomm.split, subcomm.group);
            }
            Some(group)
        };
        self.rounds[round].iter().filter_map(own_group).collect()
    }
}

impl CandidateGroup {
    /// Gives each cell the form that it has among the `reduced` candidates, which are for fewer nodes. Their number must not
    /// change, so one that has no such form is skipped.
    fn reduce(&mut self, reduced: Option<Self>) {
        let unsized_cell = |cell: &Cell| Cell { ranks: 0, nodes: 0, bytes: 0, count: 0, ..cell.clone() };
        for planned in &mut self.candidates {
            let mut forms = reduced.iter().flat_map(|group| &group.candidates);
            match forms.find(|form| unsized_cell(&form.cell) == unsized_cell(&planned.cell)) {
                Some(form) => *planned = form.clone(),
                None => {
                    planned.skip =
                        Some(format!("there is no such cell without {}", listed(&self.subcomm.missing)))
                }
            }
        }
        if let Some(reduced) = reduced {
            self.workload = reduced.workload;
        }
    }
}
