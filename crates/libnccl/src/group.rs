//! A thread's group: calls and new communicators wait here until the outermost `ncclGroupEnd`.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use collbench_comm::{Call, Communicator, StreamCalls};
use collbench_core::threads::{lock, on_threads};
use collbench_core::{Error, Result};

use crate::communicators::Rank;
use crate::errors::{answer, lacks};
use crate::transfers::{self, Transfer};

/// Work that waits for other ranks, which may be in the same group.
type Task = Box<dyn FnOnce() -> Result<()> + Send>;

#[derive(Default)]
struct Group {
    depth: u32,
    tasks: Vec<Task>,
    ranks: Vec<RankCalls>,
    /// After an error, nothing of the group runs.
    error: Option<Error>,
}

struct RankCalls {
    rank: Arc<Rank>,
    calls: Vec<Call>,
    transfers: Vec<Transfer>,
    streams: Vec<*mut c_void>,
}

pub enum Operation {
    Collective(Call),
    Transfer(Transfer),
}

thread_local!(static GROUP: RefCell<Group> = RefCell::default());

/// Runs `add` inside a group of its own, or inside the thread's open one.
pub fn together(add: impl FnOnce() -> Result<()>) -> Result<()> {
    start();
    let added = add();
    if let Err(error) = &added {
        GROUP.with_borrow_mut(|group| _ = group.error.get_or_insert(error.clone()));
    }
    end().and(added)
}

pub fn add_task(task: Task) -> Result<()> {
    together(|| {
        GROUP.with_borrow_mut(|group| group.tasks.push(task));
        Ok(())
    })
}

/// Only inside [`together`].
pub fn add_operation(rank: Arc<Rank>, operation: Operation, stream: *mut c_void) {
    GROUP.with_borrow_mut(|Group { ranks, .. }| {
        let known = ranks.iter().position(|known| Arc::ptr_eq(&known.rank, &rank));
        let new = RankCalls { rank, calls: Vec::new(), transfers: Vec::new(), streams: Vec::new() };
        ranks.extend(known.is_none().then_some(new));
        let at = known.unwrap_or(ranks.len() - 1);
        let RankCalls { calls, transfers, streams, .. } = &mut ranks[at];
        match operation {
            Operation::Collective(call) => calls.push(call),
            Operation::Transfer(transfer) => transfers.push(transfer),
        }
        streams.extend((!streams.contains(&stream)).then_some(stream));
    });
}

fn start() {
    GROUP.with_borrow_mut(|group| group.depth += 1);
}

fn end() -> Result<()> {
    let ended = GROUP.with_borrow_mut(|group| {
        group.depth =
            group.depth.checked_sub(1).ok_or_else(|| Error::Unsupported("no group is open".into()))?;
        Ok((group.depth == 0).then(|| std::mem::take(group)))
    });
    ended?.map_or(Ok(()), Group::run)
}

impl Group {
    fn run(mut self) -> Result<()> {
        self.error.map_or(Ok(()), Err)?;
        if !self.tasks.is_empty() {
            Result::<()>::from_iter(on_threads(self.tasks, |task| task()))?;
        }
        for RankCalls { rank, calls, transfers, streams } in &mut self.ranks {
            let copies = transfers::add_calls(transfers, rank, calls)?;
            if !copies.is_empty() {
                let communicator = &mut lock(&rank.communicator);
                // SAFETY: as below. The copies wait for no other rank.
                unsafe {
                    Communicator::run_on(&mut [StreamCalls { communicator, calls: &copies, streams }])
                }?;
            }
        }
        let mut communicators = Vec::from_iter(self.ranks.iter().map(|it| lock(&it.rank.communicator)));
        let each = communicators.iter_mut().zip(&self.ranks);
        let mut groups = Vec::from_iter(each.map(|(communicator, RankCalls { calls, streams, .. })| {
            StreamCalls { communicator, calls, streams }
        }));
        // SAFETY: NCCL asks the same of streams, buffers and graphs.
        unsafe { Communicator::run_on(&mut groups) }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupStart() -> c_int {
    answer("ncclGroupStart", || {
        start();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupEnd() -> c_int {
    answer("ncclGroupEnd", end)
}

/// It ends the group without running it.
#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupSimulateEnd(_estimate: *mut c_void) -> c_int {
    answer("ncclGroupSimulateEnd", || {
        let refused = together(|| Err(lacks("estimates of a group's time")));
        end().and(refused)
    })
}
