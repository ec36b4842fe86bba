//! The traces of `torch.profiler`. A call is counted and timed by its kernel alone.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::{self, Read};
use std::path::Path;

use collbench_core::collective::Collective;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::json_stream::{JsonStream, first, is_object_with};
use crate::pytorch::{self, Buffers};
use crate::{Call, Group, Kernel, Operation, Record, Source, Span, State, Step, spans};

const SHORTEST_HOST_WAIT_US: f64 = 50.0;
/// Gaps between compute kernels are kept down to this share of a step.
const SHORTEST_GAP: f64 = 1e-3;

/// What is read of every event.
#[derive(Deserialize)]
struct Event<'a> {
    #[serde(default, borrow)]
    cat: Cow<'a, str>,
    #[serde(default, borrow)]
    name: Cow<'a, str>,
    ts: Option<f64>,
    dur: Option<f64>,
}

/// An event again, for the few whose arguments matter.
#[derive(Deserialize)]
struct WithArguments<T> {
    #[serde(default)]
    args: T,
}

/// The same for a launch. Kineto may name a thread instead of numbering it.
#[derive(Deserialize)]
struct LaunchEvent {
    #[serde(default)]
    tid: serde_json::Value,
    #[serde(default)]
    args: LaunchArguments,
}

#[derive(Default, Deserialize)]
struct LaunchArguments {
    correlation: Option<u64>,
}

/// A kernel has these only if PyTorch launched it itself, so not in a CUDA graph.
#[derive(Default, Deserialize)]
#[serde(default)]
struct KernelArguments {
    correlation: Option<u64>,
    #[serde(rename = "External id")]
    external_id: Option<u64>,
    #[serde(rename = "Collective name")]
    collective: Option<String>,
    #[serde(rename = "In msg nelems")]
    input_elements: u64,
    #[serde(rename = "Out msg nelems")]
    output_elements: u64,
    dtype: String,
    #[serde(rename = "In split size")]
    input_splits: String,
    #[serde(rename = "Process Group Name")]
    group_name: Option<String>,
    #[serde(rename = "Process Group Description")]
    group_description: String,
    #[serde(rename = "Process Group Ranks")]
    group_ranks: String,
    #[serde(rename = "Group size")]
    group_size: u32,
    #[serde(rename = "Src Rank")]
    source: Option<i64>,
    #[serde(rename = "Dst Rank")]
    destination: Option<i64>,
    #[serde(rename = "Seq")]
    sequence: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DistributedInfo {
    rank: Option<u32>,
    world_size: Option<u32>,
    pg_config: Vec<Config>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    pg_name: String,
    ranks: Vec<u32>,
}

#[derive(Deserialize)]
struct Device {
    name: String,
}

/// What an event is to us.
enum Item {
    Step(Step),
    Compute(Span),
    /// A call to CUDA, which may launch kernels.
    Host(Span, Option<Launch>),
    Nccl(Span, Operation, Box<KernelArguments>),
    Other,
}

struct Launch {
    correlation: u64,
    start_us: f64,
    thread: Option<i64>,
}

/// A trace as it is being read.
struct Trace {
    record: Record,
    info: DistributedInfo,
    group_indices: HashMap<String, u32>,
    launches: Vec<Launch>,
    /// Each kernel's call, correlation, and PyTorch's number for the call.
    kernels: Vec<(Call, Option<u64>, Option<u64>)>,
}

pub fn recognises(head: &[u8]) -> bool {
    is_object_with(head, &["traceEvents", "deviceProperties", "distributedInfo"])
}

pub fn read(path: &Path, input: &mut dyn Read) -> io::Result<Record> {
    let mut trace = Trace {
        record: Record::new(Source::Kineto, path),
        info: DistributedInfo::default(),
        group_indices: HashMap::new(),
        launches: Vec::new(),
        kernels: Vec::new(),
    };
    match trace.read_document(&mut JsonStream::new(input)) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && !trace.kernels.is_empty() => {
            trace.record.is_cut_off = true;
        }
        outcome => outcome?,
    }
    if trace.kernels.is_empty() {
        return Err(io::Error::other("the trace has no NCCL kernel. Profile with `ProfilerActivity.CUDA`"));
    }
    Ok(trace.finish())
}

/// The event that `bytes` start with, and its length.
fn item(bytes: &[u8]) -> serde_json::Result<(Item, usize)> {
    let (event, length) = first::<Event>(bytes)?;
    let Some((start_us, duration_us)) = event.ts.zip(event.dur) else { return Ok((Item::Other, length)) };
    let span = Span { start_us, end_us: start_us + duration_us.max(0.0) };
    // Traces from before PyTorch 1.13 have the second spellings.
    let item = match &*event.cat {
        "kernel" | "Kernel" if event.name.trim_start_matches("void ").starts_with("nccl") => {
            let name = event.name.split('(').next().unwrap_or_default();
            Item::Nccl(span, pytorch::operation(name), first::<WithArguments<_>>(bytes)?.0.args)
        }
        "kernel" | "Kernel" => Item::Compute(span),
        "cuda_runtime" | "cuda_driver" | "Runtime" if event.name.contains("Launch") => {
            let LaunchEvent { tid, args } = first(bytes)?.0;
            Item::Host(
                span,
                args.correlation.map(|correlation| Launch { correlation, start_us, thread: tid.as_i64() }),
            )
        }
        "cuda_runtime" | "cuda_driver" | "Runtime" => Item::Host(span, None),
        "gpu_user_annotation" => Item::Other,
        _ => match event.name.strip_prefix("ProfilerStep#").map(str::parse) {
            Some(Ok(number)) => Item::Step(Step { number, span }),
            _ => Item::Other,
        },
    };
    Ok((item, length))
}

impl Trace {
    fn read_document(&mut self, json: &mut JsonStream) -> io::Result<()> {
        json.passes(b'{')?;
        while !json.passes(b'}')? {
            match json.next::<String>()?.as_str() {
                "traceEvents" if json.passes(b'[')? => self.read_events(json)?,
                "distributedInfo" => self.info = json.next()?,
                "deviceProperties" => {
                    self.record.gpu = json.next::<Vec<Device>>()?.pop().map(|device| device.name)
                }
                "baseTimeNanoseconds" => self.record.epoch_us = json.next::<f64>()? / 1e3,
                "host_name" => self.record.host = json.next()?,
                _ => _ = json.next::<IgnoredAny>()?,
            }
        }
        Ok(())
    }

    fn read_events(&mut self, json: &mut JsonStream) -> io::Result<()> {
        while !json.passes(b']')? {
            match json.next_with(item) {
                Ok(item) => self.add(item),
                // Kineto does not escape every name.
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    self.record.bad_events += 1;
                    json.skip_to_object("ph")?;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn add(&mut self, item: Item) {
        match item {
            Item::Step(step) => self.record.steps.push(step),
            Item::Compute(span) => self.record.compute.push(span),
            Item::Host(span, launch) => {
                self.launches.extend(launch);
                self.record.host_waits.extend((span.duration_us() >= SHORTEST_HOST_WAIT_US).then_some(span));
            }
            Item::Nccl(span, by_name, arguments) => {
                let call = Call {
                    group: self.group_index(&arguments),
                    state: State::Completed,
                    duration_us: Some(span.duration_us()),
                    kernel: Some(Box::new(Kernel { span, ..Kernel::default() })),
                    ..arguments.call(by_name)
                };
                let call_id = arguments.external_id.filter(|id| *id > 0 && arguments.collective.is_some());
                self.kernels.push((call, arguments.correlation, call_id));
            }
            Item::Other => {}
        }
    }

    fn group_index(&mut self, arguments: &KernelArguments) -> Option<u32> {
        let name = match &arguments.group_name {
            Some(name) => name,
            // PyTorch 2.2 and 2.3 give a group's ranks but no name.
            None if arguments.group_size > 0 => &arguments.group_ranks,
            None => return None,
        };
        if !self.group_indices.contains_key(name) {
            self.group_indices.insert(name.clone(), self.record.groups.len() as u32);
            self.record.groups.push(Group {
                name: name.clone(),
                description: pytorch::description(&arguments.group_description),
                size: arguments.group_size,
                members: pytorch::list(&arguments.group_ranks).into(),
                ..Group::default()
            });
        }
        Some(self.group_indices[name])
    }

    fn finish(mut self) -> Record {
        let mut record = self.record;
        (record.rank, record.world) = (self.info.rank, self.info.world_size);
        for config in self.info.pg_config.into_iter().filter(|config| !config.ranks.is_empty()) {
            if let Some(&index) = self.group_indices.get(&config.pg_name) {
                let group = &mut record.groups[index as usize];
                (group.size, group.members) = (config.ranks.len() as u32, config.ranks.into());
            }
        }
        record.steps.sort_by(|one, other| one.span.start_us.total_cmp(&other.span.start_us));
        record.steps.dedup_by_key(|step| step.number);
        record.host_waits = spans::merged(record.host_waits);

        let compute = spans::merged(std::mem::take(&mut record.compute));
        record.compute_us = Some(compute.iter().map(|span| span.duration_us()).sum());
        set_exposed(
            self.kernels.iter_mut().filter_map(|(call, ..)| call.kernel.as_deref_mut()).collect(),
            &compute,
        );
        let kernels = self.kernels.iter().filter_map(|(call, ..)| call.kernel.as_deref());
        record.compute = coarsened(compute, kernels.map(|kernel| kernel.span).collect(), record.steps.len());

        self.launches.sort_unstable_by_key(|launch| launch.correlation);
        record.calls = launched_calls(self.kernels, &self.launches);
        assign_steps(&mut record.calls, &record.steps);
        record
    }
}

impl KernelArguments {
    fn call(&self, by_kernel_name: Operation) -> Call {
        let peer = |rank: Option<i64>| u32::try_from(rank?).ok();
        let splits = pytorch::list::<u64>(&self.input_splits);
        let is_uneven =
            self.input_elements != self.output_elements || splits.iter().any(|split| *split != splits[0]);
        let operation = match self.collective.as_deref().map_or(Operation::Unknown, pytorch::operation) {
            Operation::Unknown => by_kernel_name,
            Operation::Send(_) => Operation::Send(peer(self.destination)),
            Operation::Recv(_) => Operation::Recv(peer(self.source)),
            Operation::Collective(Collective::AllToAll) if is_uneven => {
                Operation::Collective(Collective::AllToAllV)
            }
            operation => operation,
        };
        let buffers = Buffers {
            dtype: &self.dtype,
            input_elements: self.input_elements,
            output_elements: self.output_elements,
        };
        Call {
            operation,
            dtype: buffers.dtype(),
            bytes: buffers.bytes(operation, self.group_size),
            sequence: self.sequence.and_then(|sequence| u64::try_from(sequence).ok()),
            ..Call::default()
        }
    }
}

/// A moment at which several kernels run counts once, so the sum is that of HolisticTraceAnalysis.
fn set_exposed(mut kernels: Vec<&mut Kernel>, compute: &[Span]) {
    kernels.sort_by(|one, other| one.span.start_us.total_cmp(&other.span.start_us));
    let mut counted_until_us = f64::NEG_INFINITY;
    for kernel in kernels {
        if kernel.span.end_us > counted_until_us {
            let rest = Span { start_us: kernel.span.start_us.max(counted_until_us), ..kernel.span };
            kernel.exposed_us = spans::outside_us(rest, compute);
            counted_until_us = kernel.span.end_us;
        }
    }
}

/// Closes the gaps that are too short to be drawn and that expose no communication.
fn coarsened(compute: Vec<Span>, communication: Vec<Span>, steps: usize) -> Vec<Span> {
    let communication = spans::merged(communication);
    let extent_us =
        compute.last().zip(compute.first()).map_or(0.0, |(last, first)| last.end_us - first.start_us);
    let shortest_us = SHORTEST_GAP * extent_us / steps.max(1) as f64;
    spans::bridged(compute, |gap| {
        gap.duration_us() < shortest_us && spans::outside_us(gap, &communication) == gap.duration_us()
    })
}

fn issued_or_started_us(call: &Call) -> f64 {
    call.issued_us.or(call.kernel.as_ref().map(|kernel| kernel.span.start_us)).unwrap_or_default()
}

/// The calls in the order of their launches. One that took several kernels is one call.
fn launched_calls(mut kernels: Vec<(Call, Option<u64>, Option<u64>)>, launches: &[Launch]) -> Vec<Call> {
    for (call, correlation, _) in &mut kernels {
        let index =
            correlation.and_then(|id| launches.binary_search_by_key(&id, |launch| launch.correlation).ok());
        if let Some((launch, kernel)) = index.map(|index| &launches[index]).zip(call.kernel.as_mut()) {
            (call.issued_us, kernel.thread) = (Some(launch.start_us), launch.thread);
        }
    }
    kernels.sort_by(|one, other| issued_or_started_us(&one.0).total_cmp(&issued_or_started_us(&other.0)));
    kernels.dedup_by(|(next, _, next_id), (kept, _, kept_id)| {
        let is_same_call = next_id.is_some() && next_id == kept_id;
        if is_same_call && let Some((next, kernel)) = next.kernel.as_ref().zip(kept.kernel.as_mut()) {
            kernel.span.end_us = kernel.span.end_us.max(next.span.end_us);
            kernel.exposed_us += next.exposed_us;
            kept.duration_us = Some(kernel.span.duration_us());
        }
        is_same_call
    });
    kernels.into_iter().map(|(call, ..)| call).collect()
}

/// The GPU lags, so a call belongs to the step that launched it. Where PyTorch gave a call no sequence number, it gets
/// one from its step and its place among that step's calls in its group.
fn assign_steps(calls: &mut [Call], steps: &[Step]) {
    let mut counts = HashMap::<_, u64>::new();
    for call in calls {
        let at_us = issued_or_started_us(call);
        let step = steps.partition_point(|step| step.span.start_us <= at_us).checked_sub(1);
        if let Some(kernel) = &mut call.kernel {
            kernel.step = step.map(|index| index as u32);
        }
        let count = counts.entry((step, call.group, call.operation.is_send_or_recv())).or_default();
        *count += 1;
        call.sequence = call.sequence.or(Some(step.map_or(0, |index| steps[index].number << 32) | *count));
    }
}
