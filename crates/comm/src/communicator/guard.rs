//! The checks that keep safe code from racing on a buffer.
//!
//! A launch reserves its rank's buffers until its stream is idle. That also covers what peers and proxies do to
//! them, because they use a buffer only while its rank runs the same operation. Two things could break that rule.
//! Ranks could launch in different orders, so the order is checked. And after an abort a rank stops without waiting
//! for its peers, so its buffers then stay reserved until all ranks are gone.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex};

use collbench_core::threads::lock;
use collbench_core::{Error, Result};

use crate::device::{Access, Buffer, Reservation};

/// What the checks need to know of one rank's part in an operation.
pub struct Footprint {
    /// Counts the communicator's operations from 0, as they are prepared. It is the same on every rank.
    pub number: u64,
    pub buffers: Vec<(Buffer, Access)>,
    /// The ranks with which it exchanges messages.
    pub peers: BTreeSet<u32>,
}

/// One rank's checks.
pub struct RaceGuard {
    rank: u32,
    /// Whether all ranks share the checks. Otherwise no peer may address this rank's buffers.
    pub sees_peers: bool,
    shared: Arc<Shared>,
    unfinished: Mutex<Unfinished>,
}

/// The operations that have been launched since the rank's stream was last idle, and their buffers.
#[derive(Default)]
struct Unfinished {
    numbers: HashSet<u64>,
    reservation: Reservation,
}

/// What all ranks of a communicator share.
#[derive(Default)]
struct Shared {
    /// By rank and peer: the operations that the rank has launched, and the peer has yet to.
    ahead: Mutex<HashMap<(u32, u32), VecDeque<u64>>>,
    aborted: Mutex<Vec<Reservation>>,
}

impl RaceGuard {
    /// One for each rank of a communicator.
    pub fn for_ranks(ranks: u32) -> impl Iterator<Item = Self> {
        let shared = Arc::<Shared>::default();
        (0..ranks).map(move |rank| Self { sees_peers: true, shared: shared.clone(), ..Self::alone(rank) })
    }

    /// For a rank whose peers may be in other processes.
    pub fn alone(rank: u32) -> Self {
        Self { rank, sees_peers: false, shared: Arc::default(), unfinished: Mutex::default() }
    }

    /// Reserves a range until [`RaceGuard::finish`].
    pub fn reserve_range(&self, buffer: &Buffer, access: Access) -> Result<()> {
        lock(&self.unfinished).reservation.add(buffer, access)
    }

    /// Reserves the operation's buffers until [`RaceGuard::finish`].
    pub fn reserve(&self, operation: &Footprint) -> Result<()> {
        let mut unfinished = lock(&self.unfinished);
        if !unfinished.numbers.contains(&operation.number) {
            for (buffer, access) in &operation.buffers {
                unfinished.reservation.add(buffer, *access)?;
            }
            unfinished.numbers.insert(operation.number);
        }
        Ok(())
    }

    /// Notes a launch. It is an error if a peer launched another operation at this point.
    pub fn check_order(&self, operation: &Footprint) -> Result<()> {
        let (rank, number, mut ahead) = (self.rank, operation.number, lock(&self.shared.ahead));
        for &peer in &operation.peers {
            match ahead.get_mut(&(peer, rank)).and_then(VecDeque::pop_front) {
                None => ahead.entry((rank, peer)).or_default().push_back(number),
                Some(theirs) if theirs == number => {}
                Some(theirs) => {
                    return Err(Error::Failed(format!(
                        "the ranks launch in different orders: rank {rank} launched operation {number} where rank \
                         {peer} launched operation {theirs}"
                    )));
                }
            }
        }
        Ok(())
    }

    /// Frees the buffers once the stream is idle. After an abort, the last guard to be dropped frees them.
    pub fn finish(&self, is_aborted: bool) {
        let Unfinished { reservation, .. } = std::mem::take(&mut *lock(&self.unfinished));
        if is_aborted {
            lock(&self.shared.aborted).push(reservation);
        }
    }
}
