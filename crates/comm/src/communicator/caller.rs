//! Runs calls on CUDA streams that the library did not make, as NCCL does.

use std::ffi::c_void;
use std::sync::Arc;

use collbench_core::threads::on_threads;
use collbench_core::{Error, Result};

use super::enqueue::{CheckedGroup, Launches};
use super::programs::Program;
use super::{Call, Communicator};
use crate::device::Stream;
use crate::device::cuda::{CallerContext, CallerStream, LaunchOrder};

/// One rank's group of calls, for [`Communicator::run_on`].
pub struct StreamCalls<'a> {
    /// The rank.
    pub communicator: &'a mut Communicator,
    /// The group.
    pub calls: &'a [Call],
    /// The `CUstream`s that it comes after and before. It runs on the first. The host has none.
    pub streams: &'a [*mut c_void],
}

/// A rank's launches on its caller's streams.
pub(super) struct CallerLaunches {
    /// It holds the claim, and waits for the launches. On the host they run on it.
    stream: Stream,
    order: Option<LaunchOrder>,
    /// Programs that have left the cache, and may still be running.
    pub forgotten: Vec<Arc<Program>>,
}

impl Communicator {
    /// As [`Communicator::run`], on the caller's own streams, and for any number of ranks from one thread.
    ///
    /// A communicator's launches follow each other, whichever streams or graphs they are in. Nothing times out until
    /// [`Communicator::synchronize`] is called, and [`AbortHandle::failure`](super::AbortHandle::failure) tells of a
    /// failure before that. On the host, this returns when the calls have ended.
    ///
    /// # Safety
    /// - The streams must be alive, and on their rank's GPU.
    /// - Until the calls have ended, their buffers must live. Nothing else may use their outputs, or write their
    ///   inputs. In a [local](Communicator::local) communicator that lasts, after an abort, until all ranks are dropped.
    /// - A graph that captures the calls must not be replayed once the communicator has been dropped.
    pub unsafe fn run_on(groups: &mut [StreamCalls]) -> Result<()> {
        let _context = CallerContext::save()?;
        let check = |StreamCalls { communicator, calls, .. }: &mut StreamCalls| {
            let group = communicator.claim_for_caller().and_then(|()| communicator.check_for_caller(calls));
            communicator.log(calls, group)
        };
        let checked = Vec::from_iter(groups.iter_mut().map(check));
        let is_quick = checked.len() == 1 || checked.iter().flatten().all(CheckedGroup::is_loaded);
        let each = groups.iter_mut().map(|group| &mut *group.communicator).zip(checked);
        let load = |(communicator, group): (&mut Communicator, Result<_>)| communicator.load_all(group?);
        // Ranks that connect wait for each other.
        let loaded = match is_quick {
            true => each.map(load).collect(),
            false => on_threads(each, |rank| CallerContext::save().and_then(|_context| load(rank))),
        };
        let queue = |(group, launches): (&mut StreamCalls, Result<_>)| {
            // SAFETY: the caller's promise is the same.
            unsafe { group.communicator.queue_for_caller(&launches?, group.streams) }
        };
        // One rank's refusal does not stop the others, whose peers count on them.
        let queued = groups.iter_mut().zip(loaded).map(queue).fold(Ok(()), Result::and);
        let on_host = groups.iter_mut().filter(|group| group.communicator.device().gpu().is_none());
        on_host.map(|group| group.communicator.synchronize()).fold(queued, Result::and)
    }

    /// Waits until all that [`Communicator::run_on`] has queued has ended, as [`Stream::synchronize`] does.
    pub fn synchronize(&mut self) -> Result<()> {
        self.caller.as_mut().map_or(Ok(()), CallerLaunches::synchronize)
    }

    /// # Safety
    /// `stream` must be alive, on this rank's GPU, and capturing.
    pub(super) unsafe fn capture_on(&mut self, calls: &[Call], stream: *mut c_void) -> Result<()> {
        let _context = CallerContext::save()?;
        let group = self.caller_launches().map(drop).and_then(|()| self.check_for_caller(calls));
        let group = self.log(calls, group)?;
        let launches = self.load_all(group)?;
        // SAFETY: the caller vouches for the stream, and nothing runs yet.
        unsafe { self.queue_for_caller(&launches, &[stream]) }
    }

    fn caller_launches(&mut self) -> Result<&mut CallerLaunches> {
        let device = &self.contexts[0].device;
        match &mut self.caller {
            Some(caller) => Ok(caller),
            none => {
                let order =
                    device.gpu().map(|gpu| gpu.leave_null_stream().and_then(|()| LaunchOrder::new(gpu)));
                Ok(none.insert(CallerLaunches {
                    order: order.transpose()?,
                    stream: device.stream()?,
                    forgotten: Vec::new(),
                }))
            }
        }
    }

    fn claim_for_caller(&mut self) -> Result<()> {
        let runtime = self.runtime.clone();
        let CallerLaunches { stream, order, forgotten } = self.caller_launches()?;
        runtime.claim(stream)?;
        // That also keeps the GPU's allocator from freeing, which would wait for the kernels.
        stream.begin_external_work()?;
        if !forgotten.is_empty() && order.as_ref().is_none_or(LaunchOrder::is_idle) {
            forgotten.clear();
        }
        Ok(())
    }

    fn check_for_caller(&self, calls: &[Call]) -> Result<CheckedGroup> {
        let group = self.check(calls)?;
        match group.uses_switch() && self.device().gpu().is_some() {
            true => Err(Error::Unsupported(
                "CollNet's switch runs on the host, and cannot follow a caller's stream".into(),
            )),
            false => Ok(group),
        }
    }

    /// # Safety
    /// As for [`Communicator::run_on`].
    unsafe fn queue_for_caller(&mut self, launches: &Launches, streams: &[*mut c_void]) -> Result<()> {
        let Some(mut caller) = self.caller.take() else { return Ok(()) };
        let queued = match &mut caller.order {
            None => self.queue(launches, &mut caller.stream),
            Some(order) => {
                // SAFETY: the caller's promise is the same.
                unsafe { self.queue_in_order(launches, streams, order) }.map_err(|error| self.fail(error))
            }
        };
        self.caller = Some(caller);
        queued
    }

    /// # Safety
    /// As for [`Communicator::run_on`].
    unsafe fn queue_in_order(
        &mut self,
        launches: &Launches,
        streams: &[*mut c_void],
        order: &mut LaunchOrder,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the streams.
        let streams = streams.iter().map(|&stream| unsafe { CallerStream::new(order.gpu, stream) });
        let streams = streams.collect::<Result<Vec<_>>>()?;
        let Some((stream, others)) = streams.split_first() else {
            return Err(Error::Invalid("calls on a GPU need a stream".into()));
        };
        for (_, program) in launches.iter().filter(|_| stream.is_capturing()) {
            // A replay tells the proxy nothing, so it stays awake from now on.
            if self.programs.keep_captured(program) {
                self.runtime.proxy.iter().for_each(|proxy| proxy.set_busy(true));
            }
        }
        order.queue(stream, others, || {
            launches.iter().try_for_each(|(relocation, program)| {
                // SAFETY: the communicator keeps the program until it has ended, and the caller keeps the buffers.
                unsafe {
                    program.loaded[0].executable.launch_for_caller(relocation, stream)?;
                    program.record_for_caller(stream)
                }
            })
        })
    }
}

impl CallerLaunches {
    fn synchronize(&mut self) -> Result<()> {
        let _context = CallerContext::save()?;
        self.order.iter().try_for_each(|order| order.precede(self.stream.cuda()?))?;
        self.stream.synchronize()
    }
}

impl Drop for CallerLaunches {
    fn drop(&mut self) {
        let _ = self.synchronize();
    }
}
