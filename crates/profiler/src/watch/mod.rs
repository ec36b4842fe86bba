//! The plugin of `collbench watch`. NCCL's threads only note each call in a bounded queue. A thread of ours sends
//! the [`Message`]s to the watcher, so nothing that befalls the watcher holds up the job.

mod message;
mod queue;
mod sender;

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use message::{Call, Heartbeat, Member, Message, Part, Process, Progress, Steps};
use queue::Queue;
pub use sender::{FOLDER_VARIABLE, SOCKET_FILE, count_file};

use crate::{Communicator, Event, Id, Listener, abi};

/// This crate, as NCCL loads it.
#[cfg(not(shared_object))]
pub const SHARED_OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libnccl-profiler-collbench.so"));

#[cfg_attr(shared_object, unsafe(export_name = "ncclProfiler_v4"))]
#[cfg_attr(not(shared_object), expect(dead_code, reason = "the binary has a sweep's plugin under that name"))]
static PLUGIN: abi::Plugin<abi::Init4, abi::Body4> = crate::plugin_4::<Watch>();

/// It never changes. The GPU counts every call, and NCCL's host side only those with kernel events (before 2.31, also
/// eager ones without). Once the counts differ, NCCL reports other calls' times, or waits for ever for a report.
const MASK: u8 = abi::GROUP
    | abi::COLLECTIVE
    | abi::POINT_TO_POINT
    | abi::KERNEL_CHANNEL
    | abi::PROXY_OPERATION
    | abi::PROXY_STEP;

/// Proxy steps are timed for one call in this many. A prime does not fall in with the job's own period.
pub const STEP_SAMPLING: usize = 17;

struct Watch;

/// What an id stands for, so that most callbacks need no lock to know that there is nothing to do.
#[derive(Clone, Copy)]
enum Key {
    /// With its time of issue.
    Group(usize),
    Call(usize),
    /// With its communicator.
    Link {
        member: usize,
        is_send: bool,
    },
    Step(usize),
}

impl Key {
    const TAG_BITS: u32 = 3;

    fn id(self) -> Id {
        let (number, tag) = match self {
            Self::Group(issued_ns) => (issued_ns, 1),
            Self::Call(number) => (number, 2),
            Self::Link { member, is_send } => (member, 4 + usize::from(is_send)),
            Self::Step(number) => (number, 3),
        };
        Id(number << Self::TAG_BITS | tag)
    }

    fn of(id: Id) -> Option<Self> {
        let (number, tag) = (id.0 >> Self::TAG_BITS, id.0 % (1 << Self::TAG_BITS));
        match tag {
            1 => Some(Self::Group(number)),
            2 => Some(Self::Call(number)),
            3 => Some(Self::Step(number)),
            4 | 5 => Some(Self::Link { member: number, is_send: tag == 5 }),
            _ => None,
        }
    }
}

fn queue() -> MutexGuard<'static, Queue> {
    static QUEUE: Mutex<Queue> = Mutex::new(Queue::new());
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Listener for Watch {
    fn init(communicator: Communicator, mask: *mut c_int) -> Id {
        if sender::start().is_none() {
            return Id::UNUSED;
        }
        // SAFETY: the mask is a global of libnccl, which reads it atomically.
        unsafe { AtomicI32::from_ptr(mask) }.store(MASK.into(), Ordering::Relaxed);
        let device = current_device();
        if communicator.ranks > 1 { Id(queue().join(communicator, device)) } else { Id::UNUSED }
    }

    fn start(context: Option<Id>, _rank: u32, parent: Option<Id>, event: Event) -> Option<Id> {
        let member = context?.0;
        let key = match (event, parent.and_then(Key::of)) {
            (Event::Group, _) => Key::Group(sender::now_ns() as usize),
            (Event::Collective { function, dtype, count, choice, .. }, Some(Key::Group(issued_ns))) => {
                Key::Call(queue().add_collective(member, issued_ns as u64, function, dtype, count, choice)?)
            }
            (Event::PointToPoint { is_send, dtype, count, peer }, Some(Key::Group(issued_ns))) => {
                Key::Call(queue().add_to_batch(member, issued_ns as u64, is_send, dtype, count, peer)?)
            }
            (Event::Kernel { start_ns, .. }, Some(Key::Call(number))) => {
                queue().start_kernel(number, start_ns);
                Key::Call(number)
            }
            (Event::Link { process, is_send, .. }, Some(Key::Call(number)))
                if number % STEP_SAMPLING == 0 && sender::is_own_process(process) =>
            {
                Key::Link { member, is_send }
            }
            (Event::Step, Some(Key::Link { member, is_send })) => {
                Key::Step(queue().start_step(member, is_send, sender::now_ns()))
            }
            _ => return None,
        };
        Some(key.id())
    }

    fn enter_phase(step: Id, phase: usize, bytes: u64) {
        if let Some(Key::Step(number)) = Key::of(step) {
            queue().enter_phase(number, phase, sender::now_ns(), bytes);
        }
    }

    fn end_kernel(kernel: Id, gpu_ns: u64) {
        if let Some(Key::Call(number)) = Key::of(kernel) {
            queue().end_kernel(number, gpu_ns);
        }
    }

    fn stop(event: Id) {
        match Key::of(event) {
            Some(Key::Group(issued_ns)) => queue().close_launch(issued_ns as u64),
            Some(Key::Step(number)) => queue().end_step(number, sender::now_ns()),
            _ => {}
        }
    }

    fn finalize(context: Id) {
        // A process may end without running its exit handlers.
        let was_last = queue().leave(context.0);
        if was_last {
            sender::flush();
        }
    }
}

/// The GPU for which NCCL is making a communicator. It tells the ranks apart in a process that drives several.
fn current_device() -> Option<u32> {
    const LAZY_IF_LOADED: c_int = 1 | 4;
    unsafe extern "C" {
        fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
        fn dlsym(
            library: *mut c_void,
            name: *const c_char,
        ) -> Option<unsafe extern "C" fn(*mut u32) -> c_int>;
    }
    let mut device = 0;
    // SAFETY: nothing new is loaded, and the driver's function has that signature and changes nothing.
    unsafe {
        let driver = Some(dlopen(c"libcuda.so.1".as_ptr(), LAZY_IF_LOADED)).filter(|it| !it.is_null())?;
        (dlsym(driver, c"cuCtxGetDevice".as_ptr())?(&mut device) == 0).then_some(device)
    }
}
