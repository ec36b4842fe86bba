//! Runs calls that were not prepared. Once a shape has been seen, a call only queues a kernel.
//!
//! No rank waits to hear that the others make the same call. It logs the call, and the coordinator matches the logs
//! behind it. Until then, ranks that disagree can only fill each other's FIFOs or wait.

use std::sync::Arc;

use collbench_core::{Error, Result};

use super::launches::{self, CallShape};
use super::plan::RelocatablePlan;
use super::prepared::claim_and_reserve;
use super::programs::{Program, Terms};
use super::request::{CheckedCall, Few, check_calls, check_own_apart};
use super::{Call, Communicator};
use crate::device::{Access, Stream};
use crate::executor::Relocation;

/// [`Communicator::run`] waits for its stream once this many programs and allocations have piled up there.
const MAX_KEPT: usize = 4096;

/// A group whose arguments are sound.
pub(super) struct CheckedGroup {
    calls: Few<CheckedCall>,
    input_access: Few<Access>,
    launches: Few<(Relocation, Planned)>,
}

enum Planned {
    Loaded(Arc<Program>),
    New(Box<(Vec<CallShape>, RelocatablePlan, Terms)>),
}

pub(super) type Launches = Few<(Relocation, Arc<Program>)>;

impl Communicator {
    /// Queues a group of calls on `stream`, with the library's own choices, and returns.
    ///
    /// The first call of a kind compiles, and waits for the peers that it must connect to. Later calls wait for
    /// nobody, whatever their buffers. Only the two ranks of a send need to take part in it.
    ///
    /// If the arguments are wrong, nothing is queued. If the ranks' calls do not match, the communicator is
    /// aborted, and [`Stream::synchronize`] or a later call says how they differ.
    ///
    /// The stream may be capturing a CUDA graph. That graph must not outlive the communicator or the buffers.
    pub fn run(&mut self, calls: &[Call], stream: &mut Stream) -> Result<()> {
        let is_captured = stream.cuda().map_or(Ok(false), |cuda| cuda.is_capturing())?;
        if is_captured && stream.device().ordinal() == self.device().ordinal() {
            let stream = stream.cuda_handle().unwrap_or(std::ptr::null_mut());
            // SAFETY: the stream is alive and on this rank's GPU, and nothing runs until the caller replays the graph.
            return unsafe { self.capture_on(calls, stream) };
        } else if stream.kept() > MAX_KEPT {
            stream.synchronize()?;
        }
        let group = self.check(calls).and_then(|group| self.reserve(calls, &group, stream).map(|()| group));
        let group = self.log(calls, group)?;
        let launches = self.load_all(group)?;
        self.queue(&launches, stream)
    }

    /// Does all that needs no other rank.
    pub(super) fn check(&self, calls: &[Call]) -> Result<CheckedGroup> {
        self.runtime.check_alive()?;
        let (rank, ranks, calls) = (self.rank(), self.ranks(), check_calls(calls, self)?);
        let (mut input_access, mut launches) = (Few::from_elem(Access::Read, calls.len()), Few::new());
        for indexes in launches::split(&calls, rank, ranks)? {
            let own = || indexes.iter().map(|&index| &calls[index]);
            let (mut shapes, relocation) = launches::shapes(own(), rank);
            self.windows.locate(own(), &mut shapes, rank);
            let planned = match self.programs.find(&shapes) {
                Some(program) => Planned::Loaded(program.clone()),
                None => {
                    let own = Vec::from_iter(own().cloned());
                    let plan = RelocatablePlan::new(&own, &shapes, self.programs.may_exchange(), self)?;
                    let terms = Terms::of(&plan, &shapes, rank, ranks);
                    Planned::New(Box::new((shapes.into_vec(), plan, terms)))
                }
            };
            indexes
                .iter()
                .zip(&planned.terms().input_access)
                .for_each(|(&at, &access)| input_access[at] = access);
            launches.push((relocation, planned));
        }
        if calls.len() > 1 {
            check_own_apart(&calls, rank, &input_access)?;
        }
        Ok(CheckedGroup { calls, input_access, launches })
    }

    /// Claims the stream, and has it keep and reserve the buffers until it is idle.
    fn reserve(&self, calls: &[Call], group: &CheckedGroup, stream: &mut Stream) -> Result<()> {
        let ranges = || {
            let each = group.calls.iter().zip(calls).zip(&group.input_access);
            let all = each.flat_map(|((checked, call), &access)| {
                [(checked.input, &call.input, access), (checked.output, &call.output, Access::Write)]
            });
            all.filter_map(|(span, buffer, access)| Some((buffer.as_ref()?, span?.bytes, access)))
        };
        let reserve = || {
            let Some(guard) = &self.runtime.guard else { return Ok(()) };
            ranges()
                .try_for_each(|(buffer, bytes, access)| guard.reserve_range(&buffer.slice(0, bytes)?, access))
        };
        claim_and_reserve(stream, |stream| self.runtime.claim(stream), reserve)?;
        ranges().for_each(|(buffer, ..)| stream.keep(buffer.memory().0));
        Ok(())
    }

    /// Logs a group, or that it was refused. Otherwise the peers would take this rank's next group for this one.
    pub(super) fn log(&self, calls: &[Call], group: Result<CheckedGroup>) -> Result<CheckedGroup> {
        let log = &self.runtime.calls;
        match &group {
            Ok(group) => {
                log.add(group.launches.iter().flat_map(|(_, it)| &it.terms().descriptions).cloned())?
            }
            Err(_) => {
                let sequences = |call: &Call| {
                    launches::sequences(call.signature, &call.pairing, self.rank(), self.ranks())
                };
                log.add(
                    calls
                        .iter()
                        .flat_map(sequences)
                        .map(|(sequence, _)| (sequence, "a call that was refused".into())),
                )?;
            }
        }
        group
    }

    pub(super) fn load_all(&mut self, CheckedGroup { launches, .. }: CheckedGroup) -> Result<Launches> {
        let rank = self.rank();
        let load = |(mut relocation, planned)| {
            let program = match planned {
                Planned::Loaded(program) => program,
                Planned::New(new) => self.load(new.0, new.1, new.2).map_err(|error| self.fail(error))?,
            };
            program.complete(&mut relocation, rank);
            Ok((relocation, program))
        };
        launches.into_iter().map(load).collect()
    }

    pub(super) fn queue(&self, launches: &Launches, stream: &mut Stream) -> Result<()> {
        let queue = |(relocation, program): &(Relocation, Arc<Program>)| {
            let launch = |loaded: usize, stream: &mut Stream| {
                stream.keep(program);
                // SAFETY: the stream keeps the program and the buffers, and has all of the communicator's launches.
                unsafe { program.loaded[loaded].executable.launch_relocated(relocation, stream) }
            };
            if let Some(switch) = self.runtime.switch.as_ref().filter(|_| program.loaded.len() > 1) {
                switch.launch(|stream| launch(1, stream))?;
            }
            launch(0, stream).and_then(|()| program.record(stream))
        };
        launches.iter().try_for_each(queue).map_err(|error| self.fail(error))
    }

    /// Aborts on all ranks, which count on a logged call. If they disagree, that is the cause, and is returned.
    pub(super) fn fail(&self, error: Error) -> Error {
        let error = self.runtime.calls.disagreement().unwrap_or_else(|| self.job.blame(error));
        self.runtime.abort_flag.fail(error.clone());
        error
    }
}

impl CheckedGroup {
    pub(super) fn is_loaded(&self) -> bool {
        self.launches.iter().all(|(_, planned)| matches!(planned, Planned::Loaded(_)))
    }

    pub(super) fn uses_switch(&self) -> bool {
        self.launches.iter().any(|(_, planned)| planned.terms().uses_switch)
    }
}

impl Planned {
    fn terms(&self) -> &Terms {
        match self {
            Self::Loaded(program) => &program.terms,
            Self::New(new) => &new.2,
        }
    }
}
