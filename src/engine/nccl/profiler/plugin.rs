//! The profiler plugin's entry points. NCCL finds them among this binary's symbols.
//!
//! A handle is a number in the log and never an address, since NCCL may pass one to another process.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering};

use collbench_core::collective::{Algorithm, AlgorithmId};
use collbench_core::event::{Direction, now_ns};
use collbench_run::Used;

use super::abi::{
    self, Body4, Choice, Collective1, Collective2, Collective3, Descriptor, Handle, Init1, Init4, Plugin,
};
use super::log::{Id, ProxyLink, with_log};
use crate::engine::nccl::NODES;
use crate::engine::nccl::abi::SUCCESS;
use crate::engine::nccl::library::text;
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

const fn plugin<Init, Body>(
    init: Init,
    start_event: unsafe extern "C" fn(Handle, *mut Handle, *const Descriptor<Body>) -> c_int,
) -> Plugin<Init, Body> {
    Plugin { name: c"collbench".as_ptr(), init, start_event, stop_event, record_state, finalize }
}

#[unsafe(export_name = "ncclProfiler_v1")]
static PLUGIN_1: Plugin<Init1, Collective1> = plugin(init_1, start_event_1);
#[unsafe(export_name = "ncclProfiler_v2")]
static PLUGIN_2: Plugin<Init1, Collective2> = plugin(init_1, start_event_2);
#[unsafe(export_name = "ncclProfiler_v3")]
static PLUGIN_3: Plugin<Init1, Collective3> = plugin(init_1, start_event_3);
#[unsafe(export_name = "ncclProfiler_v4")]
static PLUGIN_4: Plugin<Init4, Body4> = plugin(init_4, start_event_4);

unsafe extern "C" fn init_1(context: *mut Handle, mask: *mut c_int) -> c_int {
    MASK.store(mask, Ordering::Release);
    // SAFETY: NCCL passes an out-pointer. Some releases take a null context for a plugin that is off.
    unsafe { context.write(handle(Some(Id::UNUSED))) };
    SUCCESS
}

unsafe extern "C" fn init_4(
    context: *mut Handle,
    mask: *mut c_int,
    _name: *const c_char,
    _hash: u64,
    nodes: c_int,
    _ranks: c_int,
    _rank: c_int,
    _log: *const c_void,
) -> c_int {
    NODES.store(nodes as u32, Ordering::Relaxed);
    // SAFETY: the arguments that the two versions share mean the same.
    unsafe { init_1(context, mask) }
}

extern "C" fn finalize(_: Handle) -> c_int {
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
        (body.input, used(&body.choice, algorithm, protocol))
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
    unsafe { start_early_event(out, event, |body| (body.input, named(&body.choice))) }
}

unsafe extern "C" fn start_event_3(
    _: Handle,
    out: *mut Handle,
    event: *const Descriptor<Collective3>,
) -> c_int {
    // SAFETY: as in version 2.
    unsafe { start_early_event(out, event, |body| (body.rest.input, named(&body.rest.choice))) }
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
        out.write(handle(id));
    }
    SUCCESS
}

unsafe extern "C" fn start_event_4(_: Handle, out: *mut Handle, event: *const Descriptor<Body4>) -> c_int {
    let start_ns = now_ns();
    // SAFETY: NCCL passes an out-pointer and a descriptor, whose kind says which part of the union is set.
    unsafe {
        let (rank, parent, body) = ((*event).rank as u32, id((*event).parent), &raw const (*event).body);
        let id = with_log(|log| match (*event).kind {
            // Some releases report nothing below a group that has no handle.
            abi::GROUP => Some(Id::UNUSED),
            abi::COLLECTIVE => {
                let collective = &(*body).collective;
                log.start_collective(rank, collective.input as u64, named(&collective.choice))
            }
            abi::POINT_TO_POINT => log.start_point_to_point(rank),
            abi::KERNEL_CHANNEL => {
                let kernel = (*body).kernel_channel;
                log.start_kernel(parent?, kernel.channel.into(), kernel.gpu_ns)
            }
            abi::PROXY_OPERATION => {
                let operation = parent.map(|_| (*body).proxy_operation)?;
                let direction = if operation.is_send == 0 { Direction::Recv } else { Direction::Send };
                log.start_link(ProxyLink {
                    rank,
                    channel: operation.channel.into(),
                    peer: operation.peer as u32,
                    direction,
                })
            }
            abi::PROXY_STEP => log.start_step(parent?, start_ns),
            _ => None,
        });
        out.write(handle(id));
    }
    SUCCESS
}

extern "C" fn stop_event(event: Handle) -> c_int {
    let stop_ns = now_ns();
    id(event).inspect(|&id| with_log(|log| log.stop(id, stop_ns)));
    SUCCESS
}

unsafe extern "C" fn record_state(event: Handle, state: c_int, argument: *const u64) -> c_int {
    let at_ns = now_ns();
    let Some(id) = id(event).filter(|_| !argument.is_null()) else { return SUCCESS };
    let phase = [abi::SEND_STATES, abi::RECEIVE_STATES]
        .iter()
        .find_map(|states| states.iter().position(|&each| each == state));
    // SAFETY: these states come with a 64-bit argument, and it is read for no other.
    unsafe {
        match phase {
            Some(phase) => with_log(|log| log.enter_phase(id, phase, at_ns, *argument)),
            None if state == abi::KERNEL_STOP => with_log(|log| log.end_kernel(id, *argument)),
            None => {}
        }
    }
    SUCCESS
}

fn handle(id: Option<Id>) -> Handle {
    std::ptr::without_provenance_mut(id.map_or(0, |id| id.0))
}

fn id(handle: Handle) -> Option<Id> {
    (!handle.is_null()).then(|| Id(handle.addr()))
}

/// # Safety
/// The names must be null or end in a zero.
unsafe fn named(choice: &Choice<*const c_char>) -> Used {
    // SAFETY: the caller vouches for them.
    unsafe { used(choice, &text(choice.algorithm), &text(choice.protocol)) }
}

fn used<Name>(choice: &Choice<Name>, algorithm: &str, protocol: &str) -> Used {
    use Algorithm::{CollNetChain, CollNetDirect, Nvls};
    let known = AlgorithmId::from(algorithm).built_in().filter(|known| known.is_in_nccl());
    // NCCL gives no channels for what runs on SHARP. Otherwise, a record without them is a symmetric kernel's, in
    // which some releases fill in nothing.
    if choice.channels == 0 && !matches!(known, Some(CollNetDirect | CollNetChain | Nvls)) {
        return Used::default();
    }
    let ran = match known {
        Some(known) => known.into(),
        None if protocol.is_empty() => AlgorithmId::Other(format!("symmetric:{algorithm}")),
        None => algorithm.into(),
    };
    Used {
        algorithm: (!algorithm.is_empty()).then_some(ran),
        protocol: protocol.parse().ok(),
        channels: Some(choice.channels.into()).filter(|&channels| channels > 0),
        threads: (choice.warps > 0).then(|| 32 * u32::from(choice.warps)),
        ..Used::default()
    }
}
