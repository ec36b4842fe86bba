//! A plugin's entry points, which turn NCCL's records into calls of a [`Listener`].

use std::ffi::{CStr, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::abi::{self, Body4, Choice, Descriptor, Handle, Init4, Plugin, SUCCESS};

/// What a plugin does with NCCL's events. They come from several threads, which must not be held up.
pub trait Listener {
    /// `mask` is NCCL's activation mask, of which a process has one. The answer is the communicator's `context`.
    fn init(communicator: Communicator, mask: *mut c_int) -> Id;
    /// Nothing more is heard of an event that gets no id.
    fn start(context: Option<Id>, rank: u32, parent: Option<Id>, event: Event) -> Option<Id>;
    fn enter_phase(step: Id, phase: usize, bytes: u64);
    fn end_kernel(kernel: Id, gpu_ns: u64);
    fn stop(event: Id);
    fn finalize(_context: Id) {}
}

/// Names an event, and is not 0. It is a number and never an address, since NCCL may pass it to another process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(pub usize);

pub struct Communicator<'a> {
    pub name: &'a str,
    /// The same on all members.
    pub hash: u64,
    pub nodes: u32,
    pub ranks: u32,
    pub rank: u32,
}

/// A name that NCCL does not give is empty.
pub enum Event<'a> {
    /// One launch of a kernel, and the parent of its calls.
    Group,
    Collective {
        function: &'a str,
        dtype: &'a str,
        count: u64,
        input: u64,
        choice: Choice<&'a str>,
    },
    PointToPoint {
        is_send: bool,
        dtype: &'a str,
        count: u64,
        peer: u32,
    },
    /// A call's work on one channel. The time is on the GPU's clock.
    Kernel {
        channel: u32,
        start_ns: u64,
    },
    /// A call's work on one network connection. The call is in `process`, which may send through our GPU.
    Link {
        process: u32,
        channel: u32,
        peer: u32,
        is_send: bool,
    },
    Step,
}

impl Id {
    /// For an event that needs a handle and is not recorded.
    pub const UNUSED: Self = Self(usize::MAX);

    pub fn handle(id: Option<Self>) -> Handle {
        std::ptr::without_provenance_mut(id.map_or(0, |id| id.0))
    }

    fn of(handle: Handle) -> Option<Self> {
        (!handle.is_null()).then(|| Self(handle.addr()))
    }
}

/// The versions of the interface differ only in these two functions.
pub const fn plugin<L: Listener, Init, Body>(
    init: Init,
    start_event: unsafe extern "C" fn(Handle, *mut Handle, *const Descriptor<Body>) -> c_int,
) -> Plugin<Init, Body> {
    Plugin {
        name: c"collbench".as_ptr(),
        init,
        start_event,
        stop_event: stop_event::<L>,
        record_state: record_state::<L>,
        finalize: finalize::<L>,
    }
}

/// Version 4, which every release from 2.27 loads.
pub const fn plugin_4<L: Listener>() -> Plugin<Init4, Body4> {
    plugin::<L, Init4, Body4>(init_4::<L>, start_event_4::<L>)
}

/// A panic that reached NCCL would end the process.
fn contained<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}

unsafe extern "C" fn init_4<L: Listener>(
    context: *mut Handle,
    mask: *mut c_int,
    name: *const c_char,
    hash: u64,
    nodes: c_int,
    ranks: c_int,
    rank: c_int,
    _log: *const c_void,
) -> c_int {
    let [nodes, ranks, rank] = [nodes, ranks, rank].map(|number| number as u32);
    // SAFETY: NCCL passes a name or null, and an out-pointer.
    unsafe {
        let communicator = Communicator { name: text(name), hash, nodes, ranks, rank };
        context.write(Id::handle(contained(|| L::init(communicator, mask))));
    }
    SUCCESS
}

unsafe extern "C" fn start_event_4<L: Listener>(
    context: Handle,
    out: *mut Handle,
    descriptor: *const Descriptor<Body4>,
) -> c_int {
    // SAFETY: NCCL passes an out-pointer and a descriptor.
    unsafe {
        let (rank, parent) = ((*descriptor).rank as u32, Id::of((*descriptor).parent));
        let event = event((*descriptor).kind, &raw const (*descriptor).body);
        let start = |event| contained(|| L::start(Id::of(context), rank, parent, event))?;
        out.write(Id::handle(event.and_then(start)));
    }
    SUCCESS
}

/// # Safety
/// `kind` must say which part of the union is set.
unsafe fn event<'a>(kind: u8, body: *const Body4) -> Option<Event<'a>> {
    // SAFETY: the caller vouches for the part, whose names are static strings.
    unsafe {
        Some(match kind {
            abi::GROUP => Event::Group,
            abi::COLLECTIVE => {
                let call = &(*body).collective;
                let (function, dtype, choice) = (text(call.function), text(call.dtype), call.choice.named());
                Event::Collective {
                    function,
                    dtype,
                    count: call.count as u64,
                    input: call.input as u64,
                    choice,
                }
            }
            abi::POINT_TO_POINT => {
                let call = &(*body).point_to_point;
                let (is_send, dtype) = (text(call.function) == "Send", text(call.dtype));
                Event::PointToPoint { is_send, dtype, count: call.count as u64, peer: call.peer as u32 }
            }
            abi::KERNEL_CHANNEL => {
                let kernel = &(*body).kernel_channel;
                Event::Kernel { channel: kernel.channel.into(), start_ns: kernel.gpu_ns }
            }
            abi::PROXY_OPERATION => {
                let link = &(*body).proxy_operation;
                let (process, peer) = (link.process as u32, link.peer as u32);
                Event::Link { process, channel: link.channel.into(), peer, is_send: link.is_send != 0 }
            }
            abi::PROXY_STEP => Event::Step,
            _ => return None,
        })
    }
}

extern "C" fn stop_event<L: Listener>(event: Handle) -> c_int {
    contained(|| Id::of(event).map(L::stop));
    SUCCESS
}

unsafe extern "C" fn record_state<L: Listener>(event: Handle, state: c_int, argument: *const u64) -> c_int {
    let Some(id) = Id::of(event).filter(|_| !argument.is_null()) else { return SUCCESS };
    let phase = [abi::SEND_STATES, abi::RECEIVE_STATES]
        .iter()
        .find_map(|states| states.iter().position(|&each| each == state));
    // SAFETY: these states come with a 64-bit argument, and it is read for no other.
    contained(|| unsafe {
        match phase {
            Some(phase) => L::enter_phase(id, phase, *argument),
            None if state == abi::KERNEL_STOP => L::end_kernel(id, *argument),
            None => {}
        }
    });
    SUCCESS
}

extern "C" fn finalize<L: Listener>(context: Handle) -> c_int {
    contained(|| Id::of(context).map(L::finalize));
    SUCCESS
}

impl Choice<*const c_char> {
    /// # Safety
    /// As for [`text`].
    pub unsafe fn named<'a>(&self) -> Choice<&'a str> {
        // SAFETY: the caller vouches for the names.
        let (algorithm, protocol) = unsafe { (text(self.algorithm), text(self.protocol)) };
        Choice { channels: self.channels, warps: self.warps, algorithm, protocol }
    }
}

/// # Safety
/// The name must be null, or end in a zero and outlive its use.
unsafe fn text<'a>(name: *const c_char) -> &'a str {
    // SAFETY: the caller vouches for it.
    if name.is_null() { "" } else { unsafe { CStr::from_ptr(name) }.to_str().unwrap_or_default() }
}
