//! Makes, finds and ends communicators. A handle is a number, so a stale or foreign one is an error.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Once};
use std::thread::JoinHandle;
use std::time::Duration;

use collbench_comm::device::cuda::CallerContext;
use collbench_comm::device::{Buffer, Device};
use collbench_comm::job::UniqueId;
use collbench_comm::{AbortHandle, Communicator, Config};
use collbench_core::collective::Backend;
use collbench_core::nccl_abi::{self as abi, SUCCESS};
use collbench_core::settings::{MAX_CTAS, MIN_CTAS};
use collbench_core::threads::lock;
use collbench_core::{Error, Result};

use crate::errors::{answer, debug, give, report};
use crate::group;
use crate::operations::ScaledSums;

/// NCCL waits for ever, and leaves time-outs to the program.
const TIMEOUT: Duration = Duration::from_secs(30 * 24 * 3600);
const NO_COLOUR: c_int = -1;

static LIVE: Mutex<BTreeMap<usize, Arc<Rank>>> = Mutex::new(BTreeMap::new());
/// The threads that drop destroyed communicators. Rank 0's coordinates until the other ranks have gone.
static LEAVING: Mutex<Vec<JoinHandle<()>>> = Mutex::new(Vec::new());

/// `ncclComm_t`.
pub type Handle = *mut c_void;

pub struct Rank {
    pub communicator: Mutex<Communicator>,
    /// These can be read while another thread waits in a call.
    pub number: u32,
    pub ranks: u32,
    pub device: Device,
    abort: AbortHandle,
    pub scaled_sums: Mutex<ScaledSums>,
    /// For the copies of sends. It must outlive the communicator's launches.
    pub scratch: Mutex<Vec<Buffer>>,
}

pub fn find(handle: Handle) -> Result<Arc<Rank>> {
    lock(&LIVE).get(&(handle as usize)).cloned().ok_or_else(not_live)
}

fn not_live() -> Error {
    Error::Invalid("the communicator is null, has been destroyed, or is another library's".into())
}

/// A GPU by its ordinal, or the thread's. `COLLBENCH_BACKEND=cpu` puts all ranks and buffers on the host.
pub fn device(ordinal: Option<c_int>) -> Result<Device> {
    match variable("COLLBENCH_BACKEND")? {
        Some(Backend::Cpu) => Ok(Device::cpu()),
        _ => Device::cuda(ordinal.map_or_else(CallerContext::current_gpu, |it| natural("the device", it))?),
    }
}

fn variable<T: std::str::FromStr<Err = Error>>(name: &str) -> Result<Option<T>> {
    let text = std::env::var_os(name).filter(|text| !text.is_empty());
    text.map(|text| text.to_string_lossy().parse().map_err(|cause| Error::invalid(name, cause))).transpose()
}

pub fn natural(what: &str, number: c_int) -> Result<u32> {
    u32::try_from(number).map_err(|_| Error::Invalid(format!("{what} is {number}")))
}

/// The environment's settings, and the program's bounds on the channels where those leave them open.
///
/// # Safety
/// `given` must be null or an `ncclConfig_t`.
unsafe fn config(given: *const abi::Config) -> Result<Config> {
    let mut config = Config {
        timeout: TIMEOUT,
        transport: variable("COLLBENCH_TRANSPORT")?,
        step_recorder: crate::steps::recorder(),
        ..Config::from_environment()?
    };
    if !given.is_null() {
        // SAFETY: the caller vouches for it, and every release's has these fields.
        let bounds = unsafe { [(MIN_CTAS, (*given).min_ctas), (MAX_CTAS, (*given).max_ctas)] };
        for (name, bound) in bounds {
            if bound != abi::UNSET && config.settings.get(name).is_none() {
                config.settings.set(name, &bound.to_string(), "ncclConfig_t");
            }
        }
    }
    Ok(config)
}

/// Gives out a handle now, and makes its communicator when the thread's group ends.
///
/// # Safety
/// `out` must be null or writable.
unsafe fn create(
    out: *mut Handle,
    make: impl FnOnce() -> Result<Option<Communicator>> + Send + 'static,
) -> Result<()> {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    let handle = NEXT.fetch_add(8, Ordering::Relaxed);
    // SAFETY: the caller's promise is the same.
    unsafe { give(out, handle as Handle) }?;
    group::add_task(Box::new(move || {
        let _context = CallerContext::save()?;
        let Some(communicator) = make()? else { return Ok(()) };
        let (number, ranks, device) =
            (communicator.rank(), communicator.ranks(), communicator.device().clone());
        if number == 0 {
            let outline = communicator.outline();
            debug(&format!("{ranks} ranks, {} channels: {}", outline.channels, outline.why));
            outline.warnings.iter().for_each(|warning| debug(warning));
        }
        let (abort, (scaled_sums, scratch)) = (communicator.abort_handle(), Default::default());
        let rank =
            Rank { communicator: communicator.into(), number, ranks, device, abort, scaled_sums, scratch };
        lock(&LIVE).insert(handle, Arc::new(rank));
        Ok(())
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGetUniqueId(id: *mut abi::UniqueId) -> c_int {
    // SAFETY: the caller gives an out-pointer.
    answer("ncclGetUniqueId", || unsafe { give(id, abi::UniqueId(UniqueId::new()?.to_bytes())) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitRank(
    out: *mut Handle,
    ranks: c_int,
    id: abi::UniqueId,
    rank: c_int,
) -> c_int {
    // SAFETY: the terms are the same.
    unsafe { ncclCommInitRankConfig(out, ranks, id, rank, std::ptr::null()) }
}

/// It always blocks, which a program that asks for the other kind must accept.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitRankConfig(
    out: *mut Handle,
    ranks: c_int,
    id: abi::UniqueId,
    rank: c_int,
    given: *const abi::Config,
) -> c_int {
    answer("ncclCommInitRank", || {
        let (id, rank, ranks) =
            (UniqueId::from_bytes(&id.0)?, natural("the rank", rank)?, natural("the size", ranks)?);
        // SAFETY: the caller gives a configuration or null.
        let (config, device) = (unsafe { config(given) }?, device(None)?);
        // SAFETY: the caller gives an out-pointer.
        unsafe { create(out, move || Communicator::from_id(id, rank, ranks, &device, &config).map(Some)) }
    })
}

/// All ranks meet at the first id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitRankScalable(
    out: *mut Handle,
    ranks: c_int,
    rank: c_int,
    count: c_int,
    ids: *const abi::UniqueId,
    given: *const abi::Config,
) -> c_int {
    if count < 1 || ids.is_null() {
        return report("ncclCommInitRankScalable", &Error::Invalid("it needs an id".into()));
    }
    // SAFETY: there is at least one id, and the other terms are the same.
    unsafe { ncclCommInitRankConfig(out, ranks, *ids, rank, given) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitAll(out: *mut Handle, count: c_int, ordinals: *const c_int) -> c_int {
    answer("ncclCommInitAll", || {
        let (id, ranks) = (UniqueId::new()?, natural("the number of devices", count)?);
        if out.is_null() {
            return Err(Error::Invalid("the list of communicators is null".into()));
        }
        let ordinal = |rank: u32| {
            // SAFETY: the caller gives null, or an ordinal for each rank.
            if ordinals.is_null() { rank as c_int } else { unsafe { *ordinals.add(rank as usize) } }
        };
        let devices = (0..ranks).map(|rank| device(Some(ordinal(rank)))).collect::<Result<Vec<_>>>()?;
        // SAFETY: null is allowed.
        let config = unsafe { config(std::ptr::null()) }?;
        group::together(|| {
            (0..).zip(devices).try_for_each(|(rank, device)| {
                let config = config.clone();
                let make = move || Communicator::from_id(id, rank, ranks, &device, &config).map(Some);
                // SAFETY: the caller gives room for each rank.
                unsafe { create(out.add(rank as usize), make) }
            })
        })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommSplit(
    parent: Handle,
    colour: c_int,
    key: c_int,
    out: *mut Handle,
    given: *const abi::Config,
) -> c_int {
    answer("ncclCommSplit", || {
        let colour = (colour != NO_COLOUR).then(|| natural("the colour", colour)).transpose()?;
        // SAFETY: the caller gives a configuration or null.
        let (parent, own) =
            (find(parent)?, (!given.is_null()).then(|| unsafe { config(given) }).transpose()?);
        let make = move || {
            let mut parent = lock(&parent.communicator);
            let config = own.unwrap_or_else(|| parent.config().clone());
            parent.split(colour, key, &config)
        };
        // SAFETY: the caller gives an out-pointer.
        unsafe {
            create(out, make)
                .and_then(|()| if colour.is_none() { give(out, std::ptr::null_mut()) } else { Ok(()) })
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommFinalize(handle: Handle) -> c_int {
    answer("ncclCommFinalize", || lock(&find(handle)?.communicator).synchronize())
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommDestroy(handle: Handle) -> c_int {
    static AT_EXIT: Once = Once::new();
    answer("ncclCommDestroy", || {
        let Some(rank) = remove(handle)? else { return Ok(()) };
        let ended = lock(&rank.communicator).synchronize();
        let leaving = leave(rank)?;
        // After a failure, the other ranks may never go.
        ended?;
        let mut all = lock(&LEAVING);
        all.retain(|thread| !thread.is_finished());
        all.push(leaving);
        // SAFETY: the function takes nothing, and stays loaded with this library.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(wait_for_other_ranks) });
        Ok(())
    })
}

/// It ends the other ranks' calls too, with an error.
#[unsafe(no_mangle)]
pub extern "C" fn ncclCommAbort(handle: Handle) -> c_int {
    answer("ncclCommAbort", || {
        let Some(rank) = remove(handle)? else { return Ok(()) };
        rank.abort.abort();
        // Another thread that is in a call finds the abort itself.
        if let Ok(mut communicator) = rank.communicator.try_lock() {
            let _aborted = communicator.synchronize();
        }
        leave(rank).map(drop)
    })
}

/// NCCL lets a null handle pass.
fn remove(handle: Handle) -> Result<Option<Arc<Rank>>> {
    (!handle.is_null()).then(|| lock(&LIVE).remove(&(handle as usize)).ok_or_else(not_live)).transpose()
}

/// One thread may end several ranks in turn, so it must not wait for the others.
fn leave(rank: Arc<Rank>) -> Result<JoinHandle<()>> {
    std::thread::Builder::new()
        .spawn(|| drop(rank))
        .map_err(|cause| Error::failed("starting a thread", cause))
}

/// A live communicator could be the rank that one of the threads waits for.
extern "C" fn wait_for_other_ranks() {
    if lock(&LIVE).is_empty() {
        lock(&LEAVING).drain(..).for_each(|thread| _ = thread.join());
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommGetAsyncError(handle: Handle, code: *mut c_int) -> c_int {
    let function = "ncclCommGetAsyncError";
    // SAFETY: the caller gives an out-pointer.
    answer(function, || unsafe {
        give(code, find(handle)?.abort.failure().map_or(SUCCESS, |error| report(function, &error)))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommCount(handle: Handle, ranks: *mut c_int) -> c_int {
    // SAFETY: the caller gives an out-pointer.
    answer("ncclCommCount", || unsafe { give(ranks, find(handle)?.ranks as c_int) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommUserRank(handle: Handle, rank: *mut c_int) -> c_int {
    // SAFETY: the caller gives an out-pointer.
    answer("ncclCommUserRank", || unsafe { give(rank, find(handle)?.number as c_int) })
}

/// The host is -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommCuDevice(handle: Handle, ordinal: *mut c_int) -> c_int {
    // SAFETY: the caller gives an out-pointer.
    answer("ncclCommCuDevice", || unsafe {
        give(ordinal, find(handle)?.device.ordinal().map_or(-1, |it| it as c_int))
    })
}
