//! Sends and receives. NCCL lets a group receive into what it sends, and nccl-tests does so. The library would refuse
//! that, so the sends first copy their data aside.

use collbench_comm::Call;
use collbench_comm::device::Buffer;
use collbench_comm::device::cuda::CallerContext;
use collbench_core::Result;
use collbench_core::collective::DataType;
use collbench_core::threads::lock;

use crate::communicators::Rank;

pub struct Transfer {
    pub is_send: bool,
    pub buffer: Buffer,
    pub dtype: DataType,
    pub peer: u32,
}

impl Transfer {
    fn call(&self, buffer: &Buffer) -> Call {
        let make = if self.is_send { Call::send } else { Call::receive };
        make(buffer, self.buffer.bytes() / self.dtype.bytes(), self.dtype, self.peer)
    }

    fn overlaps(&self, other: &Self) -> bool {
        let [(start, end), (other_start, other_end)] =
            [&self.buffer, &other.buffer].map(|it| (it.address(), it.address() + it.bytes()));
        start.max(other_start) < end.min(other_end)
    }
}

/// Adds the calls of `transfers` to `calls`, and returns a group that must run before them, which is mostly empty.
pub fn add_calls(transfers: &[Transfer], rank: &Rank, calls: &mut Vec<Call>) -> Result<Vec<Call>> {
    let is_overwritten =
        |send: &&Transfer| send.is_send && transfers.iter().any(|it| !it.is_send && it.overlaps(send));
    let room = |send: &Transfer| send.buffer.bytes().next_multiple_of(16);
    let (mut copies, mut left) = (Vec::new(), transfers.iter().filter(is_overwritten).map(room).sum());
    let scratch = (left > 0).then(|| scratch(rank, left)).transpose()?;
    for transfer in transfers {
        let Some(scratch) = scratch.as_ref().filter(|_| is_overwritten(&transfer)) else {
            calls.push(transfer.call(&transfer.buffer));
            continue;
        };
        left -= room(transfer);
        let (bytes, own) = (transfer.buffer.bytes(), rank.number);
        let copy = scratch.slice(left, bytes)?;
        copies.push(Call::send(&transfer.buffer, bytes, DataType::U8, own));
        copies.push(Call::receive(&copy, bytes, DataType::U8, own));
        calls.push(transfer.call(&copy));
    }
    Ok(copies)
}

/// A communicator's launches follow each other, so they can share it. Graphs may still use the shorter ones.
fn scratch(rank: &Rank, bytes: u64) -> Result<Buffer> {
    let mut all = lock(&rank.scratch);
    if all.last().is_none_or(|longest| longest.bytes() < bytes) {
        let _context = CallerContext::save()?;
        rank.device.gpu().map(|gpu| gpu.leave_null_stream()).transpose()?;
        all.push(rank.device.alloc(bytes.next_power_of_two())?);
    }
    Ok(all[all.len() - 1].clone())
}
