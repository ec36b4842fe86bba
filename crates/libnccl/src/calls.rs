//! The collectives, sends and receives.

use std::ffi::{c_int, c_void};

use collbench_comm::Call;
use collbench_comm::device::Buffer;
use collbench_comm::device::cuda::CallerContext;
use collbench_core::collective::{Collective, ReduceOp};
use collbench_core::nccl_abi::{CallConfig, UNSET};
use collbench_core::{Error, Result};

use crate::communicators::{Handle, Rank, find, natural};
use crate::errors::{answer, lacks};
use crate::group::{self, Operation};
use crate::operations;
use crate::transfers::Transfer;

type Pointer = *mut c_void;

/// The arguments of any call. Those that it lacks are null or 0.
#[derive(Clone, Copy, Default)]
struct Arguments {
    input: Pointer,
    output: Pointer,
    count: usize,
    dtype: c_int,
    op: c_int,
    /// The root, or the peer.
    other: c_int,
    handle: Handle,
    stream: Pointer,
}

#[derive(Clone, Copy)]
enum Kind {
    Collective(Collective),
    Send,
    Receive,
}

impl Arguments {
    /// # Safety
    /// The buffers must be as NCCL asks.
    unsafe fn add(self, kind: Kind) -> Result<()> {
        let (rank, _context) = (find(self.handle)?, CallerContext::save()?);
        // SAFETY: the caller's promise is the same.
        let operation = unsafe { self.operation(kind, &rank) }?;
        group::add_operation(rank, operation, self.stream);
        Ok(())
    }

    /// # Safety
    /// As for [`Arguments::add`].
    unsafe fn operation(self, kind: Kind, rank: &Rank) -> Result<Operation> {
        let (count, dtype) = (self.count as u64, operations::data_type(self.dtype)?);
        let other = natural("the root or the peer", self.other)?;
        let buffer = |pointer: Pointer, blocks: u64| {
            let bytes =
                count.checked_mul(blocks * dtype.bytes()).filter(|&bytes| bytes == 0 || !pointer.is_null());
            let bytes =
                bytes.ok_or_else(|| Error::Invalid("a buffer is null, or its size overflows".into()))?;
            // SAFETY: NCCL asks the same of a call's buffers.
            unsafe { Buffer::from_raw(&rank.device, pointer as u64, bytes) }
        };
        let transfer = |is_send, pointer| {
            Ok(Operation::Transfer(Transfer { is_send, buffer: buffer(pointer, 1)?, dtype, peer: other }))
        };
        let collective = match kind {
            Kind::Send => return transfer(true, self.input),
            Kind::Receive => return transfer(false, self.output),
            Kind::Collective(collective) => collective,
        };
        let (input_blocks, output_blocks) = collective.blocks(rank.ranks);
        let (input, output) = (|| buffer(self.input, input_blocks), || buffer(self.output, output_blocks));
        let is_root = rank.number == other;
        let (op, scalar) = match collective.reduces() {
            true => operations::reduce_op(self.op, dtype, rank)?,
            false => (ReduceOp::Sum, None),
        };
        let call = match collective {
            Collective::AllReduce => Call::all_reduce(&input()?, &output()?, count, dtype, op),
            Collective::AllGather => Call::all_gather(&input()?, &output()?, count, dtype),
            Collective::ReduceScatter => Call::reduce_scatter(&input()?, &output()?, count, dtype, op),
            Collective::Broadcast => {
                Call::broadcast(is_root.then(input).transpose()?.as_ref(), &output()?, count, dtype, other)
            }
            Collective::Reduce => {
                Call::reduce(&input()?, is_root.then(output).transpose()?.as_ref(), count, dtype, op, other)
            }
            Collective::Gather => {
                Call::gather(&input()?, is_root.then(output).transpose()?.as_ref(), count, dtype, other)
            }
            Collective::Scatter => {
                Call::scatter(is_root.then(input).transpose()?.as_ref(), &output()?, count, dtype, other)
            }
            _ => Call::all_to_all(&input()?, &output()?, count, dtype),
        };
        Ok(Operation::Collective(scalar.into_iter().fold(call, Call::with_scalar)))
    }
}

/// A call's own configuration may leave every choice to the library, and no more.
///
/// # Safety
/// `config` must be null or an `ncclCollConfig_t`.
unsafe fn check_unset(config: *const CallConfig) -> Result<()> {
    // SAFETY: the caller vouches for it.
    let Some(given) = (unsafe { config.as_ref() }) else { return Ok(()) };
    // SAFETY: a longer one has an event after the fields that we know.
    let has_event = given.size > size_of::<CallConfig>() && unsafe { *config.add(1).cast::<usize>() } != 0;
    let chooses = !given.algorithms.is_null() || given.min_ctas != UNSET || given.max_ctas != UNSET;
    if has_event || chooses { Err(lacks("a single call's own algorithm, blocks or event")) } else { Ok(()) }
}

/// Declares each function, and its form with a configuration. The names of its parameters are those of [`Arguments`].
macro_rules! calls {
    ($($name:ident $(and $with_config:ident)? = $kind:expr, $parameters:tt;)+) => {
        $(calls!(@one $name, $kind, $parameters); $(calls!(@one $with_config, $kind, $parameters, config);)?)+
    };
    (@one $name:ident, $kind:expr, ($($parameter:ident: $type:ty),+) $(, $config:ident)?) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($parameter: $type,)+ handle: Handle, stream: Pointer $(, $config: *const CallConfig)?) -> c_int {
            #[allow(clippy::needless_update, reason = "only some calls have every argument")]
            let arguments = Arguments { $($parameter,)+ handle, stream, ..Arguments::default() };
            // SAFETY: the caller gives buffers, and a configuration, as NCCL asks.
            answer(stringify!($name), || group::together(|| unsafe { $(check_unset($config)?;)? arguments.add($kind) }))
        }
    };
}

calls! {
    ncclAllReduce and ncclAllReduceConfig = Kind::Collective(Collective::AllReduce),
        (input: Pointer, output: Pointer, count: usize, dtype: c_int, op: c_int);
    ncclReduceScatter and ncclReduceScatterConfig = Kind::Collective(Collective::ReduceScatter),
        (input: Pointer, output: Pointer, count: usize, dtype: c_int, op: c_int);
    ncclReduce and ncclReduceConfig = Kind::Collective(Collective::Reduce),
        (input: Pointer, output: Pointer, count: usize, dtype: c_int, op: c_int, other: c_int);
    ncclAllGather and ncclAllGatherConfig = Kind::Collective(Collective::AllGather),
        (input: Pointer, output: Pointer, count: usize, dtype: c_int);
    ncclAlltoAll and ncclAlltoAllConfig = Kind::Collective(Collective::AllToAll),
        (input: Pointer, output: Pointer, count: usize, dtype: c_int);
    ncclBroadcast and ncclBroadcastConfig = Kind::Collective(Collective::Broadcast),
        (input: Pointer, output: Pointer, count: usize, dtype: c_int, other: c_int);
    ncclGather and ncclGatherConfig = Kind::Collective(Collective::Gather),
        (input: Pointer, output: Pointer, count: usize, dtype: c_int, other: c_int);
    ncclScatter and ncclScatterConfig = Kind::Collective(Collective::Scatter),
        (input: Pointer, output: Pointer, count: usize, dtype: c_int, other: c_int);
    ncclSend = Kind::Send, (input: Pointer, count: usize, dtype: c_int, other: c_int);
    ncclRecv = Kind::Receive, (output: Pointer, count: usize, dtype: c_int, other: c_int);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclBcast(
    buffer: Pointer,
    count: usize,
    dtype: c_int,
    root: c_int,
    handle: Handle,
    stream: Pointer,
) -> c_int {
    // SAFETY: the terms are the same.
    unsafe { ncclBroadcast(buffer, buffer, count, dtype, root, handle, stream) }
}
