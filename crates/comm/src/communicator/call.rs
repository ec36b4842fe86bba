//! Calls: a collective with its buffers and arguments.

use collbench_core::collective::{Collective, DataType, ReduceOp};
use serde::{Deserialize, Serialize};

use crate::device::Buffer;

/// One collective, or one send or receive, on one rank.
///
/// Counts are in elements, as in NCCL: for each rank in all-gather, reduce-scatter, gather and scatter, and
/// for each peer in all-to-all. A call is in place if its smaller buffer is the rank's own block of the larger
/// one, or if the two are the same. Buffers may be longer than the call needs, but may overlap in no other way.
#[derive(Clone, Debug)]
pub struct Call {
    pub(super) signature: Signature,
    pub(super) input: Option<Buffer>,
    pub(super) output: Option<Buffer>,
    pub(super) scalar: Option<f64>,
    pub(super) pairing: Pairing,
}

/// What every rank's call of a collective must have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Signature {
    /// Sends and receives are [`Collective::SendRecv`].
    pub collective: Collective,
    /// In elements, as [`Call`] describes.
    pub count: u64,
    /// The type of an element.
    pub dtype: DataType,
    /// `None` if the collective does not reduce.
    pub op: Option<ReduceOp>,
    /// 0 if the collective has no root.
    pub root: u32,
}

/// What differs between the ranks of a point-to-point call.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Pairing {
    /// The call is a collective with one count.
    None,
    /// A send to this rank.
    SendTo(u32),
    /// A receive from this rank.
    ReceiveFrom(u32),
    /// All-to-all-v.
    Counts {
        /// The elements for each rank.
        sends: Vec<u64>,
        /// The elements from each rank.
        receives: Vec<u64>,
    },
}

impl Call {
    /// Every rank's output becomes the reduction of all inputs.
    pub fn all_reduce(input: &Buffer, output: &Buffer, count: u64, dtype: DataType, op: ReduceOp) -> Self {
        Self::new(Collective::AllReduce, Some(input), Some(output), count, dtype).reducing(op)
    }

    /// Block `q` of every output becomes rank `q`'s input.
    pub fn all_gather(input: &Buffer, output: &Buffer, count: u64, dtype: DataType) -> Self {
        Self::new(Collective::AllGather, Some(input), Some(output), count, dtype)
    }

    /// Rank `r`'s output becomes the reduction of block `r` of all inputs.
    pub fn reduce_scatter(
        input: &Buffer,
        output: &Buffer,
        count: u64,
        dtype: DataType,
        op: ReduceOp,
    ) -> Self {
        Self::new(Collective::ReduceScatter, Some(input), Some(output), count, dtype).reducing(op)
    }

    /// Every output becomes the root's input. Other ranks need no input.
    pub fn broadcast(
        input: Option<&Buffer>,
        output: &Buffer,
        count: u64,
        dtype: DataType,
        root: u32,
    ) -> Self {
        Self::new(Collective::Broadcast, input, Some(output), count, dtype).rooted(root)
    }

    /// The root's output becomes the reduction of all inputs. Other ranks need no output.
    pub fn reduce(
        input: &Buffer,
        output: Option<&Buffer>,
        count: u64,
        dtype: DataType,
        op: ReduceOp,
        root: u32,
    ) -> Self {
        Self::new(Collective::Reduce, Some(input), output, count, dtype).reducing(op).rooted(root)
    }

    /// Block `q` of rank `r`'s input becomes block `r` of rank `q`'s output.
    pub fn all_to_all(input: &Buffer, output: &Buffer, count: u64, dtype: DataType) -> Self {
        Self::new(Collective::AllToAll, Some(input), Some(output), count, dtype)
    }

    /// All-to-all with a count for each peer. Blocks lie end to end, and the call cannot be in place.
    pub fn all_to_all_v(
        input: &Buffer,
        output: &Buffer,
        send_counts: &[u64],
        receive_counts: &[u64],
        dtype: DataType,
    ) -> Self {
        let pairing = Pairing::Counts { sends: send_counts.to_vec(), receives: receive_counts.to_vec() };
        Self { pairing, ..Self::new(Collective::AllToAllV, Some(input), Some(output), 0, dtype) }
    }

    /// Block `q` of the root's output becomes rank `q`'s input. Other ranks need no output.
    pub fn gather(input: &Buffer, output: Option<&Buffer>, count: u64, dtype: DataType, root: u32) -> Self {
        Self::new(Collective::Gather, Some(input), output, count, dtype).rooted(root)
    }

    /// Rank `r`'s output becomes block `r` of the root's input. Other ranks need no input.
    pub fn scatter(input: Option<&Buffer>, output: &Buffer, count: u64, dtype: DataType, root: u32) -> Self {
        Self::new(Collective::Scatter, input, Some(output), count, dtype).rooted(root)
    }

    /// Sends to `peer`, whose group must hold the receive. Those of a pair of ranks match in order.
    pub fn send(input: &Buffer, count: u64, dtype: DataType, peer: u32) -> Self {
        Self {
            pairing: Pairing::SendTo(peer),
            ..Self::new(Collective::SendRecv, Some(input), None, count, dtype)
        }
    }

    /// Receives from `peer`, whose group must hold the send.
    pub fn receive(output: &Buffer, count: u64, dtype: DataType, peer: u32) -> Self {
        Self {
            pairing: Pairing::ReceiveFrom(peer),
            ..Self::new(Collective::SendRecv, None, Some(output), count, dtype)
        }
    }

    /// Runs an MSCCL file that states no result, on buffers of `count` elements. Its reductions are sums.
    pub fn custom(input: &Buffer, output: &Buffer, count: u64, dtype: DataType) -> Self {
        Self::new(Collective::Custom, Some(input), Some(output), count, dtype).reducing(ReduceOp::Sum)
    }

    /// Gives this rank's scalar for [`ReduceOp::PreMulSum`]. It is rounded to the call's type.
    pub fn with_scalar(self, scalar: f64) -> Self {
        Self { scalar: Some(scalar), ..self }
    }

    /// The collective and its arguments.
    pub fn signature(&self) -> Signature {
        self.signature
    }

    /// The input and the output, where this rank has them.
    pub fn buffers(&self) -> [Option<&Buffer>; 2] {
        [self.input.as_ref(), self.output.as_ref()]
    }

    /// What [`Call::with_scalar`] gave.
    pub fn scalar(&self) -> Option<f64> {
        self.scalar
    }

    /// Its peer, or its count for each peer.
    pub fn pairing(&self) -> &Pairing {
        &self.pairing
    }

    fn new(
        collective: Collective,
        input: Option<&Buffer>,
        output: Option<&Buffer>,
        count: u64,
        dtype: DataType,
    ) -> Self {
        let signature = Signature { collective, count, dtype, op: None, root: 0 };
        Self {
            signature,
            input: input.cloned(),
            output: output.cloned(),
            scalar: None,
            pairing: Pairing::None,
        }
    }

    fn reducing(mut self, op: ReduceOp) -> Self {
        self.signature.op = Some(op);
        self
    }

    fn rooted(mut self, root: u32) -> Self {
        self.signature.root = root;
        self
    }
}

impl Signature {
    pub(crate) fn block_bytes(&self) -> u64 {
        self.count * self.dtype.bytes()
    }
}

impl std::fmt::Display for Signature {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} of {} {}", self.collective, self.count, self.dtype)?;
        self.op.iter().try_for_each(|op| write!(formatter, " with {op}"))?;
        if self.collective.has_root() { write!(formatter, " at root {}", self.root) } else { Ok(()) }
    }
}
