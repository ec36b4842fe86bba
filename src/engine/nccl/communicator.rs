//! One rank's NCCL communicator, and our calls in NCCL's terms.

use std::ffi::c_int;
use std::sync::Arc;

use collbench_comm::device::Buffer;
use collbench_comm::{Call, Pairing};
use collbench_core::collective::{Collective, DataType};
use collbench_core::{Error, Result};
use collbench_run::{Buffers, Launch};
use serde::{Deserialize, Serialize};

use super::Feature;
use super::abi::{self, CallConfig, Config, UniqueId};
use super::library::{Api, Raw};

/// What is fixed when a communicator is made. Cells that differ in it cannot share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CommConfig {
    /// `minCTAs`.
    pub least_channels: Option<u32>,
    /// `maxCTAs`.
    pub most_channels: Option<u32>,
    pub buffers: Buffers,
    /// Once a communicator has been captured in a graph, NCCL adds waits to its eager launches.
    pub launch: Launch,
    pub cta_policy: Option<u32>,
    /// nccl-tests asks for this, and jobs seldom do.
    pub nvlink_centric: bool,
    /// Whether the profiler follows its kernels. It must follow all or none, because recent releases count
    /// every kernel on the GPU but only the followed ones on the host, and would report other kernels' times.
    pub is_profiled: bool,
}

/// It is never destroyed, because that can hang. It ends with its process.
pub struct NcclComm {
    api: Arc<Api>,
    raw: Raw,
    rank: u32,
    ranks: u32,
    /// Whether `minCTAs` is only meant to build channels, as `NCCL_MIN_NCHANNELS` does. Symmetric kernels have
    /// no channels, and take it as their number of blocks.
    lifts_floor: bool,
}

impl NcclComm {
    /// Joins the other ranks, and tells NCCL about `arena` as the configuration asks. The rank's GPU must be current.
    pub fn new(
        api: Arc<Api>,
        id: UniqueId,
        rank: u32,
        ranks: u32,
        comm_config: CommConfig,
        arena: &Buffer,
    ) -> Result<Self> {
        let version = api.library.version;
        let setting = |value: Option<u32>| value.map_or(abi::UNSET, |value| value as c_int);
        let mut config = Config {
            min_ctas: setting(comm_config.least_channels),
            max_ctas: setting(comm_config.most_channels),
            cta_policy: setting(comm_config.cta_policy),
            nvlink_centric_sched: setting(comm_config.nvlink_centric.then_some(1)),
            ..Config::new(version)
        };
        let (mut raw, mut registration) = (std::ptr::null_mut(), std::ptr::null_mut());
        let (address, bytes) = (arena.address() as Raw, arena.bytes() as usize);
        // SAFETY: the arguments are out-pointers, numbers, a whole configuration and a buffer that is never freed.
        unsafe {
            api.check(
                "make a communicator",
                (api.init_rank)(&mut raw, ranks as c_int, id, rank as c_int, &mut config),
            )?;
            let code = match (comm_config.buffers, api.register_window) {
                (Buffers::Plain, _) => abi::SUCCESS,
                (Buffers::Registered, _) => (api.register)(raw, address, bytes, &mut registration),
                (Buffers::Symmetric, Some(register)) => {
                    register(raw, address, bytes, &mut registration, abi::WINDOW_SYMMETRIC)
                }
                (Buffers::Symmetric, None) => {
                    return Err(Error::Unsupported(version.lack(Feature::WINDOWS).unwrap_or_default()));
                }
            };
            api.check("register the buffers", code)?;
        }
        if comm_config.buffers != Buffers::Plain && registration.is_null() {
            return Err(Error::Unsupported(format!(
                "NCCL declined to make the buffers {}",
                comm_config.buffers
            )));
        }
        let lifts_floor = comm_config.least_channels.is_some() && comm_config.buffers != Buffers::Symmetric;
        Ok(Self { api, raw, rank, ranks, lifts_floor })
    }

    /// An error that NCCL's own threads have met, such as a lost connection.
    pub fn check_alive(&self) -> Result<()> {
        let mut state = abi::SUCCESS;
        // SAFETY: the communicator is alive, and the other argument is an out-pointer.
        self.api.check("give its state", unsafe { (self.api.async_error)(self.raw, &mut state) })?;
        self.api.check("finish an operation", if state == abi::IN_PROGRESS { abi::SUCCESS } else { state })
    }

    /// Queues `calls` as one group.
    ///
    /// # Safety
    /// `stream` must be a stream of the rank's GPU, and the buffers must outlive the work.
    pub unsafe fn enqueue(&self, calls: &[Call], stream: Raw) -> Result<()> {
        let api = &self.api;
        let mut scaled_sums = Vec::new();
        // SAFETY: the caller vouches for the stream and the buffers, and the group is always ended.
        unsafe {
            api.check("start a group", (api.group_start)())?;
            let queued = calls.iter().try_for_each(|call| {
                let op = self.operation(call, &mut scaled_sums)?;
                // A call with a configuration is not fused with the others of its group.
                let is_lifted = self.lifts_floor && calls.len() == 1;
                let lifted = is_lifted.then(|| self.add_without_floor(call, op, stream)).flatten();
                lifted.unwrap_or_else(|| self.add(call, op, stream))
            });
            let ended = api.check("launch", (api.group_end)());
            queued.and(ended)?;
            scaled_sums
                .into_iter()
                .try_for_each(|op| api.check("free an operation", (api.destroy_op)(op, self.raw)))
        }
    }

    /// The number of a call's reduction. One that had to be made is added to `made`.
    fn operation(&self, call: &Call, made: &mut Vec<c_int>) -> Result<c_int> {
        let dtype = call.signature().dtype;
        if let Some(fixed) = call.signature().op.map_or(Some(0), abi::reduce_op) {
            return Ok(fixed);
        }
        let (mut op, mut scalar) = (0, dtype.repeated_bits(call.scalar().unwrap_or(1.0)));
        let scalar = std::ptr::from_mut(&mut scalar).cast();
        // SAFETY: NCCL reads one element from the scalar before it returns.
        let code = unsafe {
            (self.api.make_scaled_sum)(&mut op, scalar, abi::data_type(dtype), abi::SCALAR_ON_HOST, self.raw)
        };
        self.api.check("make a sum with a scalar", code)?;
        made.push(op);
        Ok(op)
    }

    /// Queues a call that `minCTAs` would hold on more channels than suit its size. `None` says that it has no such
    /// floor, being made of sends and receives or from before [`Feature::CALL_BOUNDS`].
    ///
    /// # Safety
    /// As for [`NcclComm::enqueue`].
    unsafe fn add_without_floor(&self, call: &Call, op: c_int, stream: Raw) -> Option<Result<()>> {
        let (api, comm, signature, config) =
            (&*self.api, self.raw, call.signature(), &CallConfig::ANY_CHANNELS);
        let (input, output, count, dtype, root) = arguments(call);
        // SAFETY: the caller vouches for the stream and the buffers, and the configuration is a constant.
        let code = unsafe {
            match signature.collective {
                Collective::AllReduce => {
                    api.all_reduce_with?(input, output, count, dtype, op, comm, stream, config)
                }
                Collective::AllGather => {
                    api.all_gather_with?(input, output, count, dtype, comm, stream, config)
                }
                Collective::ReduceScatter => {
                    api.reduce_scatter_with?(input, output, count, dtype, op, comm, stream, config)
                }
                Collective::Broadcast => {
                    api.broadcast_with?(input, output, count, dtype, root, comm, stream, config)
                }
                Collective::Reduce => {
                    api.reduce_with?(input, output, count, dtype, op, root, comm, stream, config)
                }
                _ => return None,
            }
        };
        Some(api.check(&format!("queue {}", signature.collective), code))
    }

    /// # Safety
    /// As for [`NcclComm::enqueue`].
    unsafe fn add(&self, call: &Call, op: c_int, stream: Raw) -> Result<()> {
        let (api, comm, signature) = (&*self.api, self.raw, call.signature());
        let (input, output, count, dtype, root) = arguments(call);
        // SAFETY: the caller vouches for the stream and the buffers.
        let code = unsafe {
            match signature.collective {
                Collective::AllReduce => {
                    Some((api.all_reduce)(input, output, count, dtype, op, comm, stream))
                }
                Collective::AllGather => Some((api.all_gather)(input, output, count, dtype, comm, stream)),
                Collective::ReduceScatter => {
                    Some((api.reduce_scatter)(input, output, count, dtype, op, comm, stream))
                }
                Collective::Broadcast => {
                    Some((api.broadcast)(input, output, count, dtype, root, comm, stream))
                }
                Collective::Reduce => Some((api.reduce)(input, output, count, dtype, op, root, comm, stream)),
                Collective::AllToAll => {
                    api.all_to_all.map(|call| call(input, output, count, dtype, comm, stream))
                }
                Collective::Gather => {
                    api.gather.map(|call| call(input, output, count, dtype, root, comm, stream))
                }
                Collective::Scatter => {
                    api.scatter.map(|call| call(input, output, count, dtype, root, comm, stream))
                }
                Collective::SendRecv | Collective::AllToAllV => None,
                Collective::Custom => {
                    return Err(Error::Unsupported("NCCL runs no custom collective".into()));
                }
            }
        };
        if let Some(code) = code {
            return api.check(&format!("queue {}", signature.collective), code);
        }
        let [sends, receives] = self.pieces(call);
        for (function, pieces) in [(api.send, sends), (api.receive, receives)] {
            for Piece { peer, address, count } in pieces {
                // SAFETY: each piece lies inside one of the call's buffers.
                let code =
                    unsafe { function(address as Raw, count as usize, dtype, peer as c_int, comm, stream) };
                api.check("queue a send or a receive", code)?;
            }
        }
        Ok(())
    }

    /// A call as sends and receives, for what NCCL has no function for.
    fn pieces(&self, call: &Call) -> [Vec<Piece>; 2] {
        let ([input, output], signature) = (addresses(call), call.signature());
        let one = |peer, address| vec![Piece { peer, address, count: signature.count }];
        let blocks = |address, present: bool| {
            end_to_end(
                address,
                &vec![signature.count; if present { self.ranks as usize } else { 0 }],
                signature.dtype,
            )
        };
        let is_root = signature.root == self.rank;
        match (call.pairing(), signature.collective) {
            (Pairing::SendTo(peer), _) => [one(*peer, input), Vec::new()],
            (Pairing::ReceiveFrom(peer), _) => [Vec::new(), one(*peer, output)],
            (Pairing::Counts { sends, receives }, _) => {
                [end_to_end(input, sends, signature.dtype), end_to_end(output, receives, signature.dtype)]
            }
            (Pairing::None, Collective::Gather) => [one(signature.root, input), blocks(output, is_root)],
            (Pairing::None, Collective::Scatter) => [blocks(input, is_root), one(signature.root, output)],
            (Pairing::None, _) => [blocks(input, true), blocks(output, true)],
        }
    }
}

/// A send or a receive.
struct Piece {
    peer: u32,
    address: u64,
    count: u64,
}

/// A piece for each rank in turn.
fn end_to_end(mut address: u64, counts: &[u64], dtype: DataType) -> Vec<Piece> {
    let piece = |(&count, peer)| {
        address += count * dtype.bytes();
        Piece { peer, address: address - count * dtype.bytes(), count }
    };
    counts.iter().zip(0..).map(piece).collect()
}

/// A call's input, output, count, data type and root, as NCCL takes them.
fn arguments(call: &Call) -> (Raw, Raw, usize, c_int, c_int) {
    let ([input, output], signature) = (addresses(call).map(|address| address as Raw), call.signature());
    (input, output, signature.count as usize, abi::data_type(signature.dtype), signature.root as c_int)
}

/// A call's input and output. A missing one, which NCCL does not touch but may check, is given as the other.
fn addresses(call: &Call) -> [u64; 2] {
    let [input, output] = call.buffers();
    [input.or(output), output.or(input)].map(|buffer| buffer.map_or(0, Buffer::address))
}
