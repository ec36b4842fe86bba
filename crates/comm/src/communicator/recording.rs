//! Hands the steps of every launch that was not prepared to a [`StepRecorder`], in the order in which they ran.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use collbench_core::collective::{Collective, Placement};
use collbench_core::event::{Clock, Correction, Offset, RecordedLaunch, RecordedRank, Trace, now_ns};
use collbench_core::threads::lock;
use collbench_core::{Error, Result};
use collbench_topology::Wiring;
use fastrand::Rng;
use foldhash::HashMap;

use super::context::LoadedProgram;
use super::launches::{CallShape, sequences};
use super::plan::KernelPlan;
use super::programs::Program;
use super::{Config, Links, Pairing};
use crate::device::cuda::{CallerContext, CallerStream, Gpu, Mailbox};
use crate::device::{Advance, Device, Stream, Task};
use crate::executor::Executable;
use crate::job::{AbortFlag, Job, Sequence};

/// A GPU's clock drifts from the host's by about a microsecond in this time.
const CLOCK_PERIOD: Duration = Duration::from_millis(250);

/// Takes one rank's launches, with times on rank 0's clock. The stream waits for it, and it must not call CUDA.
pub type StepSink = Box<dyn FnMut(&RecordedLaunch, Trace) + Send>;

/// Where the steps of a program's calls go.
pub trait StepRecorder: std::fmt::Debug + Send + Sync {
    /// Each rank calls this while its communicator is made, and an error fails that.
    fn begin(&self, rank: &RecordedRank) -> Result<StepSink>;
}

type ProgramsByAddress = Mutex<HashMap<u64, Weak<Program>>>;

pub struct Recording {
    rank: u32,
    sink: Mutex<StepSink>,
    gpu: Option<&'static Gpu>,
    /// A GPU posts the address of each program that has run.
    mailbox: Option<Mailbox>,
    programs: Arc<ProgramsByAddress>,
    /// From this process's clock to rank 0's, and since when it may have drifted, if that is another clock.
    host_offset: (Offset, Option<u64>),
    abort_flag: AbortFlag,
}

impl Recording {
    /// All ranks of `job` call this.
    pub fn agree(
        job: &Job,
        device: &Device,
        wiring: &Wiring,
        links: &Links,
        config: &Config,
    ) -> Result<Option<Arc<Self>>> {
        let wanted = job.all_gather(&config.step_recorder.is_some())?;
        if let Some(other) = wanted.iter().position(|&wants| wants != wanted[0]) {
            return Err(Error::Invalid(format!(
                "of ranks 0 and {other}, only one is set to record its steps"
            )));
        }
        let Some(recorder) = &config.step_recorder else { return Ok(None) };
        let (rank, offsets) = (job.rank(), job.clock_offsets()?);
        let (communicator, offsets) = job.broadcast(|| (fastrand::u32(..), offsets))?;
        let (member, gpu) = (job.member(rank), device.gpu());
        let begin = || {
            let sink = recorder.begin(&RecordedRank {
                communicator,
                rank,
                ranks: job.ranks(),
                node: wiring.node_of(rank),
                nodes: wiring.nodes().len() as u32,
                host: member.host.clone(),
                device: device.name(),
                ordinal: device.ordinal(),
                shared_gpu: links.has_shared_gpu(),
            })?;
            let drifts_since = (member.clock != job.member(0).clock).then(now_ns);
            let host_offset = (offsets[rank as usize].unwrap_or_default(), drifts_since);
            let programs = Arc::<ProgramsByAddress>::default();
            let mailbox = gpu.map(|gpu| open_mailbox(gpu, programs.clone())).transpose()?;
            let (sink, abort_flag) = (sink.into(), job.abort_flag());
            let recording = Arc::new(Self { rank, sink, gpu, mailbox, programs, host_offset, abort_flag });
            gpu.map_or(Ok(()), |gpu| recording.follow_clock(gpu)).map(|()| Some(recording))
        };
        job.all_ok(begin())
    }

    /// A thread does it, since the program may only replay graphs.
    fn follow_clock(self: &Arc<Self>, gpu: &'static Gpu) -> Result<()> {
        gpu.leave_null_stream().and_then(|()| gpu.compare_clocks())?;
        let recording = Arc::downgrade(self);
        let follow = move || {
            let _context = CallerContext::save();
            // After a failure the last offset stays, with an error that grows.
            while recording.strong_count() > 0 && gpu.compare_clocks().is_ok() {
                std::thread::sleep(CLOCK_PERIOD);
            }
        };
        let started = std::thread::Builder::new().name("collbench-clock".into()).spawn(follow);
        started.map(drop).map_err(|cause| Error::failed("starting a thread", cause))
    }

    /// Every program comes here before its first launch.
    pub(super) fn register(&self, program: &Arc<Program>) {
        let mut programs = lock(&self.programs);
        programs.retain(|_, program| program.strong_count() > 0);
        programs.insert(Arc::as_ptr(program) as u64, Arc::downgrade(program));
    }

    fn add(&self, launch: &RecordedLaunch, executable: &Executable) {
        // An aborted launch leaves the records of an earlier one.
        let Some(mut trace) = executable.trace(self.rank).ok().filter(|_| !self.abort_flag.is_raised())
        else {
            return;
        };
        let (offset, drifts_since) = self.host_offset;
        trace
            .kernel
            .iter_mut()
            .for_each(|step| step.start_ns = step.start_ns.saturating_add_signed(offset.ns));
        let offset = offset.held_for(drifts_since.map_or(0, |since| now_ns() - since), None);
        trace.corrections.push(Correction {
            rank: self.rank,
            clock: Clock::Host,
            offset,
            drift: None,
            tick_ns: None,
        });
        trace.corrections.extend(self.gpu.and_then(|gpu| gpu.clock_correction(self.rank)));
        // The stream would wait for ever for a thread that has panicked.
        if catch_unwind(AssertUnwindSafe(|| lock(&self.sink)(launch, trace))).is_err() {
            self.abort_flag.fail(Error::Failed(format!("the step recorder of rank {} panicked", self.rank)));
        }
    }
}

fn open_mailbox(gpu: &'static Gpu, programs: Arc<ProgramsByAddress>) -> Result<Mailbox> {
    Mailbox::open(gpu, move |address| {
        let program = lock(&programs).get(&address).and_then(Weak::upgrade);
        program.inspect(|program| program.hand_to_recorder());
    })
}

impl Program {
    /// Has the launch that was just queued on `stream` recorded, if this program records.
    pub(super) fn record(self: &Arc<Self>, stream: &mut Stream) -> Result<()> {
        match (&self.recording, stream.cuda_handle().zip(stream.device().gpu())) {
            (None, _) => Ok(()),
            (_, None) => stream.push(self.clone()),
            // SAFETY: the stream is alive, keeps the program, and has all of the communicator's launches.
            (_, Some((handle, gpu))) => unsafe { self.record_for_caller(&CallerStream::new(gpu, handle)?) },
        }
    }

    /// # Safety
    /// The program must outlive the stream's work, and the communicator's launches must follow each other.
    pub(super) unsafe fn record_for_caller(self: &Arc<Self>, stream: &CallerStream) -> Result<()> {
        let (Some((recording, _)), Executable::Cuda(executable)) =
            (&self.recording, &self.loaded[0].executable)
        else {
            return Ok(());
        };
        let Some((mailbox, (records, copy))) = recording.mailbox.as_ref().zip(executable.records_and_copy())
        else {
            return Ok(());
        };
        // SAFETY: both are whole records of this GPU. The caller keeps the program, which keeps them and the mailbox.
        unsafe { mailbox.post(stream, records, copy, Arc::as_ptr(self) as u64) }
    }

    fn hand_to_recorder(&self) {
        self.recording
            .iter()
            .for_each(|(recording, launch)| recording.add(launch, &self.loaded[0].executable));
    }
}

impl Task for Program {
    fn advance(&self, _: Option<&mut Rng>) -> Advance {
        self.hand_to_recorder();
        Advance::Done
    }
}

/// `shapes` has one call at least.
pub fn describe(
    shapes: &[CallShape],
    plan: &KernelPlan,
    loaded: &LoadedProgram,
    rank: u32,
    ranks: u32,
) -> RecordedLaunch {
    let bytes = |shape: &CallShape| match &shape.pairing {
        Pairing::Counts { sends, receives } => {
            u64::max(sends.iter().sum(), receives.iter().sum()) * shape.signature.dtype.bytes()
        }
        _ => shape.signature.block_bytes() * shape.signature.collective.most_blocks(ranks),
    };
    let total = |receives: bool| {
        shapes.iter().filter(|it| matches!(it.pairing, Pairing::ReceiveFrom(_)) == receives).map(bytes).sum()
    };
    let largest = shapes.iter().max_by_key(|shape| bytes(shape)).expect("there is a call");
    let (signature, all) =
        (largest.signature, shapes.iter().flat_map(|it| sequences(it.signature, &it.pairing, rank, ranks)));
    let transfers = all.filter_map(|(sequence, _)| match sequence {
        Sequence::Transfers { from, to } => Some([from, to]),
        _ => None,
    });
    RecordedLaunch {
        collective: signature.collective,
        dtype: signature.dtype,
        op: signature.op,
        root: signature.collective.has_root().then_some(signature.root),
        placement: if largest.is_in_place() { Placement::In } else { Placement::Out },
        is_symmetric: largest.places.is_some(),
        calls: shapes.len() as u32,
        bytes: u64::max(total(false), total(true)),
        algorithm: plan.algorithm.clone().into(),
        protocol: plan.wire.protocol,
        channels: plan.parts[0].schedule.channels,
        threads: loaded.executable.threads(),
        transport: loaded.transport,
        transfers: (signature.collective == Collective::SendRecv).then(|| transfers.collect()),
    }
}
