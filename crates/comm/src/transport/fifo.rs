//! The memory of a connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use collbench_core::Result;
use collbench_core::event::Direction;
use collbench_schedule::lower::EndAddresses;
use collbench_schedule::{AddressEntry, AddressTable, FIFO_SLOTS};

use super::MessageBuffers;
use super::history::{History, Recording};
use crate::device::cuda::Gpu;
use crate::device::{Device, Memory};

/// Offsets in a half. Each counter has a cache line of its own, since different threads write them.
const TAIL: u64 = 0;
const HEAD: u64 = 128;
const CLEAR_TO_SEND: u64 = HEAD + 8;
const SLOTS: u64 = 256;
/// The room for an end's count, which is always in the device's own memory.
const COUNT_BYTES: u64 = 128;

/// What kind of half an end needs.
#[derive(Clone, Copy)]
pub struct HalfSpec {
    pub direction: Direction,
    pub proxied: bool,
    /// The position, among its proxy's, of the adapter that it uses.
    pub adapter: usize,
    pub on_host: bool,
    /// Whether another process addresses it.
    pub is_exported: bool,
    /// Whether the connection has slots, at either end.
    pub has_slots: bool,
    /// The size of the slots that this end holds, or 0.
    pub slot_bytes: u64,
    /// Whether each slot has a second one, which a network writes instead because it could tear LL's words.
    pub has_shadows: bool,
}

/// One end's own memory.
#[derive(Clone)]
pub struct Half {
    pub spec: HalfSpec,
    pub memory: Arc<Memory>,
    pub offset: u64,
    /// Where its messages lie, if they are zero-copy transfers.
    pub zero_copy_transfers: Option<Arc<MessageBuffers>>,
    counts: Arc<Memory>,
    count_offset: u64,
}

/// One end of an established connection. It keeps alive all the memory that its addresses point to.
pub struct End {
    pub addresses: EndAddresses,
    half: Half,
    _peer: Option<Arc<Memory>>,
    /// The proxy serves the connection for as long as someone holds this.
    history: Option<Arc<History>>,
}

impl HalfSpec {
    pub fn bytes(&self) -> u64 {
        (SLOTS + FIFO_SLOTS * self.slot_bytes * (1 + u64::from(self.has_shadows))).next_multiple_of(SLOTS)
    }
}

impl Half {
    /// Allocates many at once, because each call to the driver is slow.
    pub fn allocate(device: &Device, specs: &[HalfSpec]) -> Result<Vec<Self>> {
        if specs.is_empty() {
            return Ok(Vec::new());
        }
        let total =
            |on_host| specs.iter().filter(|spec| spec.on_host == on_host).map(HalfSpec::bytes).sum::<u64>();
        let counts = Memory::on(device, total(false) + specs.len() as u64 * COUNT_BYTES)?;
        let host = match total(true) {
            0 => counts.clone(),
            bytes if specs.iter().any(|spec| spec.on_host && spec.is_exported) => {
                Memory::exportable(device, bytes)?
            }
            bytes => Memory::shared_with(device, bytes)?,
        };
        let mut used = [0, 0];
        let first_count = total(false);
        let half = |(&spec, index): (&HalfSpec, u64)| {
            let used = &mut used[usize::from(spec.on_host)];
            *used += spec.bytes();
            let memory = if spec.on_host { host.clone() } else { counts.clone() };
            Self {
                spec,
                memory,
                offset: *used - spec.bytes(),
                zero_copy_transfers: None,
                counts: counts.clone(),
                count_offset: first_count + index * COUNT_BYTES,
            }
        };
        Ok(specs.iter().zip(0..).map(half).collect())
    }

    fn address(&self) -> u64 {
        self.memory.address() + self.offset
    }

    pub fn tail(&self) -> &AtomicU64 {
        self.memory.word(self.offset + TAIL)
    }

    pub fn head(&self) -> &AtomicU64 {
        self.memory.word(self.offset + HEAD)
    }

    /// Where a kernel tells its proxy the number and the size of a message.
    pub fn notice(&self, number: u64) -> &AtomicU64 {
        self.memory.word(self.offset + TAIL + number % FIFO_SLOTS * 8)
    }

    pub fn slot(&self, number: u64) -> *mut u8 {
        (self.address() + SLOTS + number % FIFO_SLOTS * self.spec.slot_bytes) as *mut u8
    }

    pub fn shadow(&self, number: u64) -> *const u8 {
        self.slot(number).wrapping_add((FIFO_SLOTS * self.spec.slot_bytes) as usize)
    }

    /// The last message that the receiving kernel is ready for. A FIFO has no such limit.
    pub fn clear_to_send(&self) -> u64 {
        self.zero_copy_transfers
            .as_ref()
            .map_or(u64::MAX, |_| self.memory.word(self.offset + CLEAR_TO_SEND).load(Ordering::Acquire))
    }

    /// Where a message of this length lies, unless it is too long for its slot or is not the zero-copy transfer that
    /// is due.
    pub fn place(&self, number: u64, bytes: u64) -> Option<*mut u8> {
        let Some(transfers) = &self.zero_copy_transfers else {
            return (bytes <= self.spec.slot_bytes).then(|| self.slot(number));
        };
        let entry = transfers.address_table.entry(number).filter(|entry| entry.bytes == bytes)?;
        Some((transfers.memories[entry.buffer].address() + entry.offset) as *mut u8)
    }

    /// The GPU in whose memory a message lies. A FIFO that a proxy serves is always on the host.
    pub fn gpu_of(&self, number: u64) -> Option<&'static Gpu> {
        let transfers = self.zero_copy_transfers.as_ref()?;
        transfers.memories[transfers.address_table.entry(number)?.buffer].gpu()
    }

    /// All that a network which addresses memory itself reads or writes.
    pub fn places(&self) -> Arc<MessageBuffers> {
        self.zero_copy_transfers.clone().unwrap_or_else(|| {
            let entry = |number| {
                let start = if self.spec.has_shadows { self.shadow(number) } else { self.slot(number) };
                let offset = start as u64 - self.memory.address();
                AddressEntry { buffer: 0, offset, bytes: self.spec.slot_bytes, pass_stride: 0 }
            };
            let mut address_table = AddressTable::default();
            address_table.push((1..=FIFO_SLOTS).map(entry).collect(), 1);
            Arc::new(MessageBuffers { memories: vec![self.memory.clone()], address_table })
        })
    }

    /// `peer` is the address of the other end's half.
    fn addresses(&self, peer: u64) -> EndAddresses {
        let (sender, receiver) = match self.spec.direction {
            Direction::Send => (self.address(), peer),
            Direction::Recv => (peer, self.address()),
        };
        EndAddresses {
            slots: self.spec.has_slots.then_some(receiver + SLOTS),
            count: self.counts.address() + self.count_offset,
            tail: receiver + TAIL,
            head: sender + HEAD,
            clear_to_send: sender + CLEAR_TO_SEND,
            proxied: self.spec.proxied,
        }
    }
}

impl End {
    pub(super) fn joined(half: Half, peer: Arc<Memory>, peer_offset: u64) -> Self {
        Self {
            addresses: half.addresses(peer.address() + peer_offset),
            half,
            _peer: Some(peer),
            history: None,
        }
    }

    pub(super) fn proxied(half: Half, history: Arc<History>) -> Self {
        Self { addresses: half.addresses(half.address()), half, _peer: None, history: Some(history) }
    }

    pub(super) fn own_bytes(&self) -> u64 {
        self.half.spec.bytes()
    }

    /// How many messages this end has been launched for. Its rank's stream must be idle.
    pub fn count(&self) -> Result<u64> {
        if self.half.counts.gpu().is_none() {
            // A worker may be storing it at this moment.
            return Ok(self.half.counts.word(self.half.count_offset).load(Ordering::Relaxed));
        }
        let mut bytes = [0; 8];
        self.half.counts.read(self.half.count_offset, &mut bytes)?;
        Ok(u64::from_ne_bytes(bytes))
    }

    /// Has the proxy, if there is one, time the latest `messages` for as long as the result lives.
    pub fn record(&self, messages: usize) -> Option<Recording> {
        self.history.as_ref().map(|history| history.record(messages))
    }
}
