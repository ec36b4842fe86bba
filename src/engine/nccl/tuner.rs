//! The tuner plugin that forces an algorithm and a protocol. NCCL finds it among this binary's symbols.
//!
//! NCCL tells a tuner neither the rank nor the call, so there is one forced choice for the process. That is enough,
//! because all ranks of a process work on the same cell.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use collbench_core::collective::{Algorithm, Collective, Protocol};
use collbench_core::threads::lock;
use collbench_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::abi::SUCCESS;

/// The cost of a pair that must not be chosen.
const RULED_OUT: f32 = -1.0;
/// In NCCL's order.
const COLLECTIVES: [Collective; 5] = [
    Collective::Broadcast,
    Collective::Reduce,
    Collective::AllGather,
    Collective::ReduceScatter,
    Collective::AllReduce,
];
pub const PROTOCOLS: [Protocol; 3] = [Protocol::Ll, Protocol::Ll128, Protocol::Simple];

/// What to force.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ForcedChoice {
    pub collective: Collective,
    /// Smaller calls are left alone, which spares the barrier.
    pub least_bytes: u64,
    pub algorithm: Algorithm,
    /// `None` leaves the protocol to NCCL's costs.
    pub protocol: Option<Protocol>,
}

/// How often NCCL has asked about a call that was to be forced.
#[derive(Clone, Copy)]
pub struct CallCounts {
    applied: u64,
    ruled_out: u64,
}

static STATE: Mutex<(Option<ForcedChoice>, CallCounts)> =
    Mutex::new((None, CallCounts { applied: 0, ruled_out: 0 }));

/// Whether NCCL asks its tuner about this collective. The others are sends and receives.
pub fn covers(collective: Collective) -> bool {
    COLLECTIVES.contains(&collective)
}

/// Applies `forced` to the calls that follow.
pub fn set(forced: Option<ForcedChoice>) {
    lock(&STATE).0 = forced;
}

pub fn counts() -> CallCounts {
    lock(&STATE).1
}

impl ForcedChoice {
    /// Whether the calls made since `before` were forced.
    pub fn confirm(&self, before: CallCounts) -> Result<()> {
        let now = counts();
        // NCCL may first ask with an empty table, while it considers its symmetric kernels.
        if now.applied != before.applied {
            Ok(())
        } else if now.ruled_out != before.ruled_out {
            Err(Error::Unsupported(format!("NCCL rules out {self} for this {}", self.collective)))
        } else {
            Err(Error::Failed(format!("NCCL did not call the tuner plugin, so {self} was not forced")))
        }
    }

    /// Rules out all else, if something that it allows is available. Says whether it was.
    fn apply(&self, costs: &mut [f32], protocols: usize) -> bool {
        let allows = |at: usize| {
            Algorithm::NCCL.get(at / protocols) == Some(&self.algorithm)
                && self.protocol.is_none_or(|protocol| PROTOCOLS.get(at % protocols) == Some(&protocol))
        };
        if !costs.iter().enumerate().any(|(at, &cost)| allows(at) && cost >= 0.0) {
            return false;
        }
        for (at, cost) in costs.iter_mut().enumerate() {
            // Some releases take the least cost even if it is negative, so the others become dear instead.
            if !allows(at) && *cost != RULED_OUT {
                *cost = f32::MAX;
            }
        }
        true
    }
}

impl std::fmt::Display for ForcedChoice {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}", self.algorithm)?;
        self.protocol.iter().try_for_each(|protocol| write!(formatter, " with {protocol}"))
    }
}

type Context = *mut c_void;

/// `ncclTuner_v3_t` and `ncclTuner_v4_t`, which differ in the arguments of one function.
#[repr(C)]
struct Plugin<GetCollInfo> {
    name: *const c_char,
    init: unsafe extern "C" fn(usize, usize, *const c_void, *mut Context) -> c_int,
    get_coll_info: GetCollInfo,
    destroy: extern "C" fn(Context) -> c_int,
}

// SAFETY: it is constant, and its name is a static string.
unsafe impl<GetCollInfo> Sync for Plugin<GetCollInfo> {}

type GetCollInfo3 =
    unsafe extern "C" fn(Context, c_int, usize, c_int, *mut f32, c_int, c_int, *mut c_int) -> c_int;
type GetCollInfo4 =
    unsafe extern "C" fn(Context, c_int, usize, c_int, *mut f32, c_int, c_int, c_int, *mut c_int) -> c_int;

#[unsafe(export_name = "ncclTunerPlugin_v3")]
static PLUGIN_3: Plugin<GetCollInfo3> =
    Plugin { name: c"collbench".as_ptr(), init, get_coll_info: get_coll_info_3, destroy };

#[unsafe(export_name = "ncclTunerPlugin_v4")]
static PLUGIN_4: Plugin<GetCollInfo4> =
    Plugin { name: c"collbench".as_ptr(), init, get_coll_info: get_coll_info_4, destroy };

unsafe extern "C" fn init(_ranks: usize, nodes: usize, _log: *const c_void, context: *mut Context) -> c_int {
    super::NODES.store(nodes as u32, Ordering::Relaxed);
    // SAFETY: NCCL passes an out-pointer.
    unsafe { context.write(std::ptr::null_mut()) };
    SUCCESS
}

extern "C" fn destroy(_: Context) -> c_int {
    SUCCESS
}

/// The channel count is left alone: it comes from the communicator's limits, as it would in a job.
unsafe extern "C" fn get_coll_info_3(
    _: Context,
    collective: c_int,
    bytes: usize,
    _operations: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    _channels: *mut c_int,
) -> c_int {
    let (forced, counts) = &mut *lock(&STATE);
    let collective = COLLECTIVES.get(collective as usize);
    if let Some(forced) =
        forced.filter(|forced| Some(&forced.collective) == collective && bytes as u64 >= forced.least_bytes)
    {
        // SAFETY: NCCL's table is one flat array of this length, although its header declares rows of pointers.
        let costs = unsafe { std::slice::from_raw_parts_mut(costs, (algorithms * protocols) as usize) };
        match forced.apply(costs, protocols as usize) {
            true => counts.applied += 1,
            false => counts.ruled_out += 1,
        }
    }
    SUCCESS
}

unsafe extern "C" fn get_coll_info_4(
    context: Context,
    collective: c_int,
    bytes: usize,
    operations: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    _registered: c_int,
    channels: *mut c_int,
) -> c_int {
    // SAFETY: the arguments that the two versions share mean the same.
    unsafe { get_coll_info_3(context, collective, bytes, operations, costs, algorithms, protocols, channels) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ring(protocol: Option<Protocol>) -> ForcedChoice {
        ForcedChoice {
            collective: Collective::AllReduce,
            least_bytes: 2,
            algorithm: Algorithm::Ring,
            protocol,
        }
    }

    #[test]
    fn a_rule_never_revives_what_nccl_ruled_out() {
        const DEAR: f32 = f32::MAX;
        let table = [1.0, -1.0, 2.0, 9.0, -1.0, 8.0];
        let applied = |forced: ForcedChoice| {
            let mut costs = table;
            (forced.apply(&mut costs, 3), costs)
        };
        assert_eq!(applied(ring(Some(Protocol::Ll))), (true, [DEAR, -1.0, DEAR, 9.0, -1.0, DEAR]));
        assert_eq!(applied(ring(None)), (true, [DEAR, -1.0, DEAR, 9.0, -1.0, 8.0]));
        assert_eq!(applied(ring(Some(Protocol::Ll128))), (false, table));
        assert_eq!(applied(ForcedChoice { algorithm: Algorithm::Pat, ..ring(None) }), (false, table));
    }
}
