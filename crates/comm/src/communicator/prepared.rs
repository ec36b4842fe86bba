//! Operations that are ready to launch, alone or as a graph, and their traces.

use std::sync::Arc;
use std::time::{Duration, Instant};

use collbench_core::collective::{Protocol, Transport};
use collbench_core::event::{Message, ProxyStep, Trace};
use collbench_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::context::LoadedProgram;
use super::guard::{Footprint, RaceGuard};
use super::runtime::Runtime;
use crate::device::cuda::CudaGraph;
use crate::device::{Marks, Memory, Stream};
use crate::job::Sequence;

/// A group of calls that can be launched any number of times, on the buffers that it was prepared with.
/// It keeps those alive. Clones are the same operation.
#[derive(Clone)]
pub struct Prepared(pub(super) Arc<Operation>);

pub(super) struct Operation {
    pub runtime: Arc<Runtime>,
    /// The rank's program, and then the switch's if this rank runs one.
    pub loaded: Vec<LoadedProgram>,
    pub _buffers: Vec<Arc<Memory>>,
    pub footprint: Footprint,
    pub used: Used,
}

/// What an operation really runs with. It is the same on every rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Used {
    /// A built-in algorithm's name, several joined by `+`, or `msccl:` and a file's name.
    pub algorithm: String,
    /// The protocol.
    pub protocol: Protocol,
    /// The most channels on any rank.
    pub channels: u32,
    /// The most threads in any block. The host has no blocks.
    pub threads: Option<u32>,
    /// The size of each FIFO, where messages go through one.
    pub fifo_bytes: u64,
    /// The slowest kind of link.
    pub transport: Transport,
    /// Which form of the algorithm it is, if there are several, and which settings had a say in the choice.
    pub note: Option<String>,
}

/// A sequence of operations that is queued with one call. On a GPU it is a CUDA graph.
pub struct Graph(Arc<Recorded>);

struct Recorded {
    cuda: Option<CudaGraph>,
    operations: Vec<Prepared>,
    _marks: Vec<Marks>,
}

impl Prepared {
    /// What the library chose, and how much of what was asked for it could use.
    pub fn used(&self) -> &Used {
        &self.0.used
    }

    /// Queues the operation and returns. A communicator's launches must all be on one stream until that has
    /// been synchronized; a launch on a second one is an error that queues nothing. So is a launch on buffers that
    /// are [in use](crate::device::Buffer) elsewhere. If another communicator's launches on this stream use them, it waits
    /// for those. A launch in another order than a peer's aborts the communicator.
    pub fn launch(&self, stream: &mut Stream) -> Result<()> {
        launch_checked(std::slice::from_ref(self), stream, |stream| self.queue(stream))
    }

    /// Only for [`launch_checked`] to call.
    fn queue(&self, stream: &mut Stream) -> Result<()> {
        self.launch_switch()?;
        stream.keep(&self.0);
        // SAFETY: the stream keeps the operation, which keeps all that it addresses, and the claim puts the
        // communicator's launches on this one stream.
        unsafe { self.0.loaded[0].executable.launch(stream) }
    }

    fn launch_switch(&self) -> Result<()> {
        let Some((switch, loaded)) = self.0.runtime.switch.as_ref().zip(self.0.loaded.get(1)) else {
            return Ok(());
        };
        switch.launch(|stream| {
            stream.keep(&self.0);
            // SAFETY: as in `launch`. The switch has one stream.
            unsafe { loaded.executable.launch(stream) }
        })
    }

    /// This rank's timed steps. The operation must have been prepared as traced, have been the communicator's
    /// last launch, and have ended.
    pub fn trace(&self) -> Result<Trace> {
        let Operation { runtime, loaded, .. } = &*self.0;
        if !loaded[0].traced {
            return Err(Error::Invalid("the operation was not prepared as traced".into()));
        }
        let mut trace = loaded[0].executable.trace(runtime.rank)?;
        // The proxy may not yet have seen the last slots released.
        runtime.proxy.iter().for_each(|proxy| proxy.set_busy(true));
        let added = self.add_proxy_steps(&mut trace);
        runtime.proxy.iter().for_each(|proxy| proxy.set_busy(false));
        added.map(|()| trace)
    }

    fn add_proxy_steps(&self, trace: &mut Trace) -> Result<()> {
        let (rank, loaded) = (self.0.runtime.rank, &self.0.loaded[0]);
        let launched_ns = trace.kernel.iter().map(|step| step.start_ns).min().unwrap_or(0);
        for (link, messages, recording) in &loaded.recordings {
            let last = loaded.ends[link].count()?;
            let (first, began) = (last.saturating_sub(*messages), Instant::now());
            let message_times = loop {
                match recording.message_times(first, last) {
                    Some(message_times) => break message_times,
                    None if began.elapsed() > self.0.runtime.timeout => {
                        return Err(Error::Timeout(format!(
                            "rank {rank} waited for its proxy to finish with rank {}",
                            link.peer
                        )));
                    }
                    None => std::thread::sleep(Duration::from_micros(50)),
                }
            };
            trace.dropped += messages - message_times.len() as u64;
            trace.proxy.extend(message_times.into_iter().map(|times| {
                // A slot that was free all along is waited on only from the launch.
                let mut times_ns = times.times_ns;
                times_ns[0] = times_ns[0].max(launched_ns).min(times_ns[1]);
                ProxyStep {
                    rank,
                    channel: link.channel,
                    direction: link.direction,
                    message: Message { peer: link.peer, number: (times.number - first - 1) as u32 },
                    bytes: times.bytes,
                    start_ns: times_ns[0],
                    phase_ns: [0, 1, 2].map(|phase| times_ns[phase + 1].saturating_sub(times_ns[phase])),
                }
            }));
        }
        Ok(())
    }
}

impl Operation {
    /// Peers in other processes are heard from only later.
    fn check_order(&self, guard: &RaceGuard) -> Result<()> {
        let Self { runtime, footprint, .. } = self;
        if guard.sees_peers {
            return guard.check_order(footprint);
        }
        let description = Arc::<str>::from(format!("operation {}", footprint.number));
        let with = |&peer: &u32| Sequence::Launches {
            lower: peer.min(runtime.rank),
            higher: peer.max(runtime.rank),
        };
        runtime.calls.add(footprint.peers.iter().map(|peer| (with(peer), description.clone())))
    }
}

impl Graph {
    /// Records launches of `operations`, in order, without running them.
    ///
    /// On a shared GPU this may wait for running kernels, so no other rank may be ahead with its launches.
    pub fn capture(operations: &[Prepared], stream: &mut Stream) -> Result<Self> {
        Self::capture_marked(operations, stream, |_| None)
    }

    /// The same, where on a GPU each operation is followed by the mark that `mark_after` gives for its position.
    pub fn capture_marked<'a>(
        operations: &[Prepared],
        stream: &mut Stream,
        mark_after: impl Fn(usize) -> Option<(&'a Marks, usize)>,
    ) -> Result<Self> {
        operations.iter().try_for_each(|operation| operation.0.runtime.claim(stream))?;
        let marked = Vec::from_iter((0..operations.len()).map(mark_after));
        let capture = |cuda| {
            operations.iter().zip(&marked).try_for_each(|(each, mark)| {
                // SAFETY: nothing runs now, and a replay keeps the operations and the marks alive.
                unsafe {
                    each.0.loaded[0].executable.launch_on(cuda)?;
                    mark.map_or(Ok(()), |(marks, mark)| marks.launch(mark, stream))
                }
            })
        };
        let cuda = stream.cuda().ok().map(|cuda| cuda.capture(|| capture(cuda))).transpose()?;
        let _marks = marked.into_iter().flatten().map(|(marks, _)| marks.clone()).collect();
        let graph = Self(Arc::new(Recorded { cuda, operations: operations.to_vec(), _marks }));
        stream.keep(&graph.0);
        Ok(graph)
    }

    /// Queues all the operations and returns. It makes the checks of [`Prepared::launch`] for all of them at once,
    /// so operations of different communicators cannot share a buffer that one of them writes.
    pub fn launch(&self, stream: &mut Stream) -> Result<()> {
        let operations = &self.0.operations;
        launch_checked(operations, stream, |stream| {
            let Some(cuda) = &self.0.cuda else {
                return operations.iter().try_for_each(|operation| operation.queue(stream));
            };
            operations.iter().try_for_each(Prepared::launch_switch)?;
            stream.keep(&self.0);
            // SAFETY: the stream keeps the graph and its operations.
            unsafe { stream.cuda()?.replay(cuda) }
        })
    }
}

/// Claims the operations' communicators for `stream`, and reserves their buffers.
fn reserve(operations: &[Prepared], stream: &mut Stream) -> Result<()> {
    let claim = |stream: &mut Stream| operations.iter().try_for_each(|each| each.0.runtime.claim(stream));
    let reserve =
        || guarded(operations).try_for_each(|(guard, operation)| guard.reserve(&operation.footprint));
    claim_and_reserve(stream, claim, reserve)
}

/// If another communicator's launches on `stream` hold the buffers, it waits for those.
pub(super) fn claim_and_reserve(
    stream: &mut Stream,
    claim: impl Fn(&mut Stream) -> Result<()>,
    reserve: impl Fn() -> Result<()>,
) -> Result<()> {
    claim(stream)?;
    match reserve() {
        // The stream's order is not enough: if the other communicator is aborted, its peers may go on writing.
        Err(_) if stream.watched() > 1 => {
            stream.synchronize()?;
            claim(stream).and_then(|()| reserve())
        }
        outcome => outcome,
    }
}

/// Makes the checks for launching `operations`, and then has `queue` launch them.
fn launch_checked(
    operations: &[Prepared],
    stream: &mut Stream,
    queue: impl FnOnce(&mut Stream) -> Result<()>,
) -> Result<()> {
    reserve(operations, stream)?;
    let ordered = guarded(operations).try_for_each(|(guard, operation)| operation.check_order(guard));
    // The peers count on these launches by now, and would take the next ones for them.
    let abort =
        |_: &Error| guarded(operations).for_each(|(_, operation)| _ = operation.runtime.abort_flag.raise());
    ordered.and_then(|()| queue(stream)).inspect_err(abort)
}

fn guarded(operations: &[Prepared]) -> impl Iterator<Item = (&RaceGuard, &Operation)> {
    operations
        .iter()
        .filter_map(|Prepared(operation)| Some((operation.runtime.guard.as_ref()?, &**operation)))
}
