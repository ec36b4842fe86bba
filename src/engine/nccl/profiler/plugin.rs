//! The profiler plugin's entry points. NCCL finds them among this binary's symbols.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering};

use collbench_core::collective::Algorithm;
use collbench_core::event::{Direction, now_ns};
use collbench_profiler::abi::{
    self, Body4, Choice, Collective1, Collective2, Collective3, Descriptor, Handle, Init1, Init4, Plugin,
    SUCCESS,
};
use collbench_profiler::{Communicator, Event, Id, Listener, plugin, plugin_4};
use collbench_run::Used;

use super::log::{ProxyLink, with_log};
use crate::engine::nccl::NODES;
use crate::engine::nccl::tuner::PROTOCOLS;

/// NCCL's activation mask, of which a process has one.
static MASK: AtomicPtr<c_int> = AtomicPtr::new(std::ptr::null_mut());

/// Asks for these kinds of event from the calls that follow.
pub fn activate(kinds: u8) {
    let mask = MASK.load(Ordering::Acquire);
    if !mask.is_null() {
        // SAFETY: the mask is a global of libnccl, which is never unloaded and reads it atomically.
        unsafe { AtomicI32::from_ptr(mask) }.store(kinds.into(), Ordering::Relaxed);
    }
}

#[unsafe(export_name = "ncclProfiler_v1")]
static PLUGIN_1: Plugin<Init1, Collective1> = plugin::<Sweep, Init1, _>(init_1, start_event_1);
#[unsafe(export_name = "ncclProfiler_v2")]
static PLUGIN_2: Plugin<Init1, Collective2> = plugin::<Sweep, Init1, _>(init_1, start_event_2);
#[unsafe(export_name = "ncclProfiler_v3")]
static PLUGIN_3: Plugin<Init1, Collective3> = plugin::<Sweep, Init1, _>(init_1, start_event_3);
#[unsafe(export_name = "ncclProfiler_v4")]
static PLUGIN_4: Plugin<Init4, Body4> = plugin_4::<Sweep>();

struct Sweep;

impl Listener for Sweep {
    fn init(communicator: Communicator, mask: *mut c_int) -> Id {
        NODES.store(communicator.nodes, Ordering::Relaxed);
        MASK.store(mask, Ordering::Release);
        Id::UNUSED
    }

    fn start(_: Option<Id>, rank: u32, parent: Option<Id>, event: Event) -> Option<Id> {
        let start_ns = now_ns();
        with_log(|log| match event {
            // Some releases report nothing below a group that has no handle.
            Event::Group => Some(Id::UNUSED),
            Event::Collective { input, choice, .. } => log.start_collective(rank, input, used(choice)),
            Event::PointToPoint { .. } => log.start_point_to_point(rank),
            Event::Kernel { channel, start_ns } => log.start_kernel(parent?, channel, start_ns),
            Event::Link { channel, peer, is_send, .. } => {
                let direction = if is_send { Direction::Send } else { Direction::Recv };
                parent.and_then(|_| log.start_link(ProxyLink { rank, channel, peer, direction }))
            }
            Event::Step => log.start_step(parent?, start_ns),
        })
    }

    fn enter_phase(step: Id, phase: usize, bytes: u64) {
        let at_ns = now_ns();
        with_log(|log| log.enter_phase(step, phase, at_ns, bytes));
    }

    fn end_kernel(kernel: Id, gpu_ns: u64) {
        with_log(|log| log.end_kernel(kernel, gpu_ns));
    }

    fn stop(event: Id) {
        let stop_ns = now_ns();
        with_log(|log| log.stop(event, stop_ns));
    }
}

unsafe extern "C" fn init_1(context: *mut Handle, mask: *mut c_int) -> c_int {
    MASK.store(mask, Ordering::Release);
    // SAFETY: NCCL passes an out-pointer. Some releases take a null context for a plugin that is off.
    unsafe { context.write(Id::handle(Some(Id::UNUSED))) };
    SUCCESS
}

unsafe extern "C" fn start_event_1(
    _: Handle,
    out: *mut Handle,
    event: *const Descriptor<Collective1>,
) -> c_int {
    let numbered = |body: &Collective1| {
        let algorithm =
            Algorithm::NCCL.get(usize::from(body.choice.algorithm)).map_or("", |each| each.name());
        let protocol = PROTOCOLS.get(usize::from(body.choice.protocol)).map_or("", |each| each.name());
        let Choice { channels, warps, .. } = body.choice;
        (body.input, used(Choice { channels, warps, algorithm, protocol }))
    };
    // SAFETY: NCCL passes an out-pointer and a descriptor.
    unsafe { start_early_event(out, event, numbered) }
}

unsafe extern "C" fn start_event_2(
    _: Handle,
    out: *mut Handle,
    event: *const Descriptor<Collective2>,
) -> c_int {
    // SAFETY: NCCL passes an out-pointer and a descriptor, whose names are static strings.
    unsafe { start_early_event(out, event, |body| (body.input, used(body.choice.named()))) }
}

unsafe extern "C" fn start_event_3(
    _: Handle,
    out: *mut Handle,
    event: *const Descriptor<Collective3>,
) -> c_int {
    // SAFETY: as in version 2.
    unsafe { start_early_event(out, event, |body| (body.rest.input, used(body.rest.choice.named()))) }
}

/// Versions 1 to 3 are asked only what a collective runs with.
unsafe fn start_early_event<Body>(
    out: *mut Handle,
    event: *const Descriptor<Body>,
    read: impl FnOnce(&Body) -> (*const c_void, Used),
) -> c_int {
    // SAFETY: the caller vouches for both pointers, and the body is read only as what its kind says it is.
    unsafe {
        let id = match (*event).kind {
            abi::GROUP => Some(Id::UNUSED),
            abi::COLLECTIVE => {
                let (input, used) = read(&(*event).body);
                with_log(|log| log.start_collective((*event).rank as u32, input as u64, used))
            }
            _ => None,
        };
        out.write(Id::handle(id));
    }
    SUCCESS
}

fn used(Choice { channels, warps, algorithm, protocol }: Choice<&str>) -> Used {
    Used::of_nccl(algorithm, protocol, channels, warps)
}
