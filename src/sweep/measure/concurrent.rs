//! The pass for a call that a job runs at once with another kind: each of NCCL's candidates is timed again, while its
//! worker runs the other call in a second group.
//!
//! The two groups cross, so every step is one of the whole job, and all ranks take the same decisions.

use std::collections::BTreeMap;

use collbench_comm::job::Job;
use collbench_core::collective::{Collective, Placement, ReduceOp};
use collbench_core::{Error, Result};
use collbench_run::{Measured, Row, Status};
use serde::de::DeserializeOwned;

use super::rows::{combine, end, judge, prefixed};
use super::statistics::Samples;
use super::{MAX_BATCH, Measurer};
use crate::engine::nccl::NcclOptions;
use crate::sweep::job_calls::{Concurrent, JobCall};
use crate::sweep::plan::{CandidateGroup, PlannedCell};
use crate::sweep::runner::{Command, Reply};
use crate::sweep::worker::{Patience, SecondGroup, WorkerRequest, WorkerSpec};
use crate::sweep::workload::CellWorkload;

/// The other call, as this rank takes part in it.
struct Other<'a> {
    whole: &'a Job,
    concurrent: Concurrent,
    group: SecondGroup,
    /// Which of its split's groups that is.
    number: u32,
    workload: CellWorkload,
}

impl Measurer<'_> {
    /// Replaces the times of the rows, if the job runs their call at once with another. All ranks of `whole` must call this.
    pub(super) fn time_concurrently(
        &mut self,
        whole: &Job,
        group: &CandidateGroup,
        measured: &mut [Measured],
    ) {
        let Some(other) = self.other_call(whole, group) else { return };
        let of_nccl = group.candidates.iter().enumerate().filter(|(_, planned)| planned.overrides.is_some());
        let mut sampled = Vec::from_iter(of_nccl.map(|(at, planned)| (at, planned, None)));
        // In turns, as in the first pass.
        while !sampled.is_empty() {
            sampled.retain_mut(|(at, planned, samples)| {
                let measured = &mut measured[*at];
                self.advance(&other, planned, samples, &mut measured.row).unwrap_or_else(|error| {
                    if measured.row.status == Status::Ok {
                        end(measured, &error);
                    }
                    false
                })
            });
        }
    }

    /// Loads a cell that has no samples yet, or else takes one. Says whether it needs more.
    fn advance(
        &mut self,
        other: &Other,
        planned: &PlannedCell,
        samples: &mut Option<Samples>,
        row: &mut Row,
    ) -> Result<bool> {
        self.agree_to_go_on(other, planned, row)?;
        let outcome = match samples {
            Some(samples) => self.sample_concurrently(other, planned, samples, row),
            None => self.load_beside(other, planned).map(|()| true),
        };
        samples.get_or_insert_default();
        // All ranks have the same error, so all replace the worker.
        outcome.or_else(|error| self.rank.runners.recover(planned).and(Err(error)))
    }

    fn other_call<'w>(
        &self,
        whole: &'w Job,
        CandidateGroup { workload, subcomm, .. }: &CandidateGroup,
    ) -> Option<Other<'w>> {
        let (all, &CellWorkload { collective, dtype, .. }) = (&self.plan.request.concurrent_calls, workload);
        let concurrent =
            *all.get(&JobCall { split: subcomm.split, collective, bytes: workload.bytes(), dtype })?;
        let (split, own_rank) = (concurrent.call.split, subcomm.ranks[self.job.rank() as usize]);
        let mut subcomms = self.plan.rounds.iter().flatten().filter(|it| it.split == split);
        let (subcomm, rank) =
            subcomms.find_map(|it| Some((it, it.ranks.iter().position(|&it| it == own_rank)? as u32)))?;
        let ranks = subcomm.ranks.len() as u32;
        let work = |JobCall { collective, bytes, dtype, .. }| {
            let collective =
                if collective == Collective::AllToAllV { Collective::AllToAll } else { collective };
            CellWorkload {
                collective,
                dtype,
                op: collective.reduces().then_some(ReduceOp::Sum),
                root: collective.has_root().then_some(0),
                placement: Placement::Out,
                aggregate: 1,
                ranks,
                count: bytes / collective.most_blocks(ranks) / dtype.bytes(),
                matrix: None,
                has_fixed_batch: true,
                ..*workload
            }
        };
        // One runner serves all calls of its group.
        let of_group = all.values().filter(|it| it.call.split == split);
        let arena_bytes = of_group.map(|it| work(it.call).arena_bytes()).max()?;
        let group = SecondGroup { split, rank, ranks, arena_bytes };
        Some(Other { whole, concurrent, group, number: subcomm.group, workload: work(concurrent.call) })
    }

    /// A cell may have ended in another group, or lost its worker to another cell.
    fn agree_to_go_on(&self, other: &Other, planned: &PlannedCell, row: &Row) -> Result<()> {
        let is_ready = row.status == Status::Ok && self.rank.runners.is_connected(planned);
        let ready = other.whole.reduce(&is_ready, |all| all.into_iter().filter(|&it| it).count())?;
        let cause = || format!("not every rank still had it, to run beside {}", other.concurrent);
        if ready == self.plan.ranks as usize { Ok(()) } else { Err(Error::Unsupported(cause())) }
    }

    /// The other call is left to NCCL's own choice, under the cell's variables and limit.
    fn load_beside(&mut self, other: &Other, planned: &PlannedCell) -> Result<()> {
        let (spec, options) = overrides(planned)?;
        let (cell, comm_config) = (planned.cell.number, options.comm_config);
        let in_other = |request| WorkerRequest::In(other.group, Box::new(request));
        let is_connected: bool = self.ask(other, spec, in_other(WorkerRequest::IsConnected(comm_config)))?;
        if other.whole.reduce(&is_connected, |all| all.contains(&false))? {
            let own =
                (other.group.rank == 0).then(|| self.ask_alone(spec, &in_other(WorkerRequest::UniqueId)));
            let own: Option<Vec<u8>> = other.whole.all_ok(own.transpose())?;
            let own = own.map(|id| (other.number, id));
            let mut ids = other.whole.reduce(&own, |all| BTreeMap::from_iter(all.into_iter().flatten()))?;
            let unique_id = ids.remove(&other.number).unwrap_or_default();
            self.ask::<()>(other, spec, in_other(WorkerRequest::Connect { comm_config, unique_id }))?;
        }
        let (workload, options) =
            (other.workload.clone(), NcclOptions { comm_config, forced: None, follows_kernels: false });
        self.ask::<()>(other, spec, in_other(WorkerRequest::Prepare { cell, workload, options }))?;
        let length = u64::from(other.concurrent.count).min(MAX_BATCH);
        let execute = |command| WorkerRequest::Execute { cell, command };
        // NCCL connects and loads kernels in a first call, which must not wait behind another.
        for request in [
            in_other(execute(Command::LoadBatch { length, launch: planned.cell.launch, traced: false })),
            in_other(execute(Command::Time { salt: None })),
            execute(Command::LoadSingle),
        ] {
            self.share_within(other, planned, request, Patience::FirstCall)?;
        }
        Ok(())
    }

    /// Says whether it needs more samples. After the last, both calls' outputs are checked and the row gets its times.
    fn sample_concurrently(
        &mut self,
        other: &Other,
        planned: &PlannedCell,
        samples: &mut Samples,
        row: &mut Row,
    ) -> Result<bool> {
        let (cell, salt, group) = (planned.cell.number, self.fresh_salt(), other.group);
        let execute = |command| WorkerRequest::Execute { cell, command };
        self.share_with_all(
            other,
            planned,
            WorkerRequest::In(group, execute(Command::Queue { salt }).into()),
        )?;
        let reply = self.share_with_all(other, planned, WorkerRequest::TimeBeside { group, cell, salt })?;
        samples.add_reply(&reply, planned.cell.aggregate.into());
        let Some(timing) = self.timing_of(samples) else { return Ok(true) };
        (row.timing, row.note) =
            (Some(timing), prefixed(format!("timed beside {}", other.concurrent), &row.note));
        row.spare_cores = samples.spare_cores(self.plan.cores_per_rank);
        let own = self.share_with_all(other, planned, execute(Command::Verify))?;
        let others =
            self.share_with_all(other, planned, WorkerRequest::In(group, execute(Command::Verify).into()))?;
        let _ = judge(&own, " beside the other call", row) && judge(&others, " in the other call", row);
        Ok(false)
    }

    /// The replies of the whole job's ranks as one.
    fn share_with_all(
        &mut self,
        other: &Other,
        planned: &PlannedCell,
        request: WorkerRequest,
    ) -> Result<Reply> {
        self.share_within(other, planned, request, Patience::Command)
    }

    fn share_within(
        &mut self,
        other: &Other,
        planned: &PlannedCell,
        request: WorkerRequest,
        patience: Patience,
    ) -> Result<Reply> {
        let own = self.rank.runners.workers.ask(self.job.rank(), overrides(planned)?.0, &request, patience);
        let own = own.map_err(|error| self.rank.runners.abort(planned, error));
        other.whole.reduce(&own, |outcomes| combine(outcomes, self.plan.request.method.timeout))?
    }

    /// This rank's answer, once every rank has one.
    fn ask<T: DeserializeOwned>(
        &self,
        other: &Other,
        spec: &WorkerSpec,
        request: WorkerRequest,
    ) -> Result<T> {
        other.whole.all_ok(self.ask_alone(spec, &request))
    }

    fn ask_alone<T: DeserializeOwned>(&self, spec: &WorkerSpec, request: &WorkerRequest) -> Result<T> {
        self.rank.runners.workers.ask(self.job.rank(), spec, request, Patience::Setup)
    }
}

fn overrides(planned: &PlannedCell) -> Result<(&WorkerSpec, NcclOptions)> {
    let overrides =
        planned.overrides.as_ref().ok_or_else(|| Error::Failed("the cell is not one of NCCL's".into()))?;
    Ok((&overrides.spec, overrides.options))
}
