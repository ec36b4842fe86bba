//! Allocations on the host or a GPU, the handles by which ranks share them, and users' views of them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use bytemuck::{Pod, Zeroable};
use collbench_core::threads::lock;
use collbench_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::Device;
use super::cuda::{Attached, Gpu, Residence};
use super::mapping::Mapping;
use super::reservation::{Access, Holder, Reserved};
use crate::job::random;

/// Every live allocation, so that a rank can turn a peer's handle into a reference that keeps it alive.
static LIVE: Mutex<BTreeMap<u64, Weak<Memory>>> = Mutex::new(BTreeMap::new());
/// This process's name, which anyone can see in its socket's, and its secret.
static PROCESS: LazyLock<Result<[u64; 2]>> = LazyLock::new(random);

/// One allocation, zeroed at first and aligned to at least 256 bytes.
pub struct Memory {
    handle: MemoryHandle,
    address: u64,
    bytes: u64,
    pub(super) owner: Owner,
    reserved: Reserved,
}

pub(super) enum Owner {
    /// Pages of the host, which are pinned if a GPU addresses them.
    Mapping {
        pages: Arc<Mapping>,
        _pinned: Option<Attached>,
    },
    Gpu(&'static Gpu, Residence),
    /// Another process's GPU memory.
    Imported(Attached),
    /// The user's own memory, on this GPU or on the host.
    User(Option<&'static Gpu>),
}

/// Names an allocation to another rank, and entitles that rank's process to import it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct MemoryHandle {
    process: [u64; 2],
    serial: u64,
}

/// A range of a device's memory. Clones and slices share the allocation, and keep it alive.
///
/// Any thread may hold a buffer, but a range has either one writer or any number of readers. A launch counts as a
/// reader of its inputs and a writer of its outputs until its stream has been synchronized. A read, write or launch
/// that would break this rule fails with [`Error::Invalid`].
///
/// After an abort, peers may still be using the buffers of unfinished operations. Those buffers stay in use until
/// every rank's communicator, operations and graphs have been dropped, and their streams synchronized or dropped.
#[derive(Clone)]
pub struct Buffer {
    memory: Arc<Memory>,
    offset: u64,
    bytes: u64,
}

/// Ranges of buffers that nobody else may write, or in some cases read, until this is dropped.
#[derive(Default)]
pub struct Reservation {
    holder: Holder,
    memories: BTreeMap<MemoryHandle, Arc<Memory>>,
}

impl MemoryHandle {
    /// The public name of this process.
    pub fn own_process() -> Result<u64> {
        Ok(PROCESS.clone()?[0])
    }

    pub(super) fn process(self) -> u64 {
        self.process[0]
    }
}

impl Memory {
    /// The device's own memory.
    pub fn on(device: &Device, bytes: u64) -> Result<Arc<Self>> {
        Self::allocate(device, Residence::Device, bytes)
    }

    /// Host memory that the device can address too.
    pub fn shared_with(device: &Device, bytes: u64) -> Result<Arc<Self>> {
        Self::allocate(device, Residence::Pinned, bytes)
    }

    /// Host memory that the device and the machine's other processes can address too.
    pub fn exportable(device: &Device, bytes: u64) -> Result<Arc<Self>> {
        Self::on_host(device, bytes, Mapping::shareable)
    }

    fn allocate(device: &Device, residence: Residence, bytes: u64) -> Result<Arc<Self>> {
        match device.gpu() {
            Some(gpu) => Self::register(gpu.allocate(residence, bytes)?, bytes, Owner::Gpu(gpu, residence)),
            None => Self::on_host(device, bytes, Mapping::private),
        }
    }

    fn on_host(device: &Device, bytes: u64, map: fn(u64) -> std::io::Result<Mapping>) -> Result<Arc<Self>> {
        let failure = |cause| Error::failed(format!("allocating {bytes} bytes on the host"), cause);
        Self::of_pages(device, map(bytes).map_err(failure)?, bytes)
    }

    pub(super) fn of_pages(device: &Device, pages: Mapping, bytes: u64) -> Result<Arc<Self>> {
        let pages = Arc::new(pages);
        // SAFETY: the range is that of `pages`.
        let pinned = device.gpu().map(|gpu| unsafe { gpu.pin(pages.address, pages.bytes, pages.clone()) });
        Self::register(pages.address, bytes, Owner::Mapping { pages, _pinned: pinned.transpose()? })
    }

    pub(super) fn register(address: u64, bytes: u64, owner: Owner) -> Result<Arc<Self>> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let handle = MemoryHandle { process: PROCESS.clone()?, serial: NEXT.fetch_add(1, Ordering::Relaxed) };
        let memory = Arc::new(Self { handle, address, bytes, owner, reserved: Reserved::default() });
        lock(&LIVE).insert(handle.serial, Arc::downgrade(&memory));
        Ok(memory)
    }

    pub fn handle(&self) -> MemoryHandle {
        self.handle
    }

    /// An allocation of this process.
    pub(super) fn find(handle: MemoryHandle) -> Option<Arc<Self>> {
        let found = lock(&LIVE).get(&handle.serial).and_then(Weak::upgrade);
        found.filter(|memory| memory.handle == handle)
    }

    /// Checks a range that a peer has named.
    pub fn check_holds(&self, offset: u64, bytes: u64) -> Result<()> {
        if offset.checked_add(bytes).is_none_or(|end| end > self.bytes) {
            return Err(Error::Failed(format!(
                "a peer offered {bytes} bytes at offset {offset} of only {}",
                self.bytes
            )));
        }
        Ok(())
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The GPU that holds it, if the host cannot address it.
    pub fn gpu(&self) -> Option<&'static Gpu> {
        match self.owner {
            Owner::Gpu(gpu, Residence::Device)
            | Owner::User(Some(gpu))
            | Owner::Imported(Attached { gpu, .. }) => Some(gpu),
            _ => None,
        }
    }

    /// The word at `offset` of host memory.
    pub fn word(&self, offset: u64) -> &AtomicU64 {
        assert!(self.gpu().is_none() && offset.is_multiple_of(8) && offset / 8 < self.bytes / 8);
        // SAFETY: the word is aligned, inside host memory that lives as long as `self`, and only used atomically.
        unsafe { AtomicU64::from_ptr((self.address + offset) as *mut u64) }
    }

    /// Copies `data` in, and returns when it is there. No stream may be using the range.
    pub fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        assert!(offset + data.len() as u64 <= self.bytes);
        // SAFETY: the source is a slice, and the destination was just checked to be inside this allocation.
        unsafe { self.copy(self.address + offset, data.as_ptr() as u64, data.len()) }
    }

    /// Copies out. No stream may be writing the range.
    pub fn read(&self, offset: u64, data: &mut [u8]) -> Result<()> {
        assert!(offset + data.len() as u64 <= self.bytes);
        // SAFETY: as in `write`.
        unsafe { self.copy(data.as_mut_ptr() as u64, self.address + offset, data.len()) }
    }

    /// # Safety
    /// One range is inside this allocation, and the other is separate host memory.
    unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            match self.gpu() {
                _ if bytes == 0 => {}
                Some(gpu) => gpu.copy(to, from, bytes)?,
                None => std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes),
            }
        }
        Ok(())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        lock(&LIVE).remove(&self.handle.serial);
        if let Owner::Gpu(gpu, residence) = self.owner {
            gpu.release(residence, self.address, self.bytes);
        }
    }
}

impl Buffer {
    pub(super) fn whole(memory: Arc<Memory>) -> Self {
        Self { offset: 0, bytes: memory.bytes, memory }
    }

    /// Wraps memory that was allocated elsewhere. A GPU address that is not on `device` is an error.
    ///
    /// # Safety
    /// The range must stay valid until every clone of the buffer, every operation prepared with it on any
    /// rank, and all queued work that uses it are gone. Nothing else may touch it while such work runs.
    /// That includes other buffers that wrap the same memory. After an abort, such work may run until all ranks
    /// have dropped the communicator and its operations.
    pub unsafe fn from_raw(device: &Device, address: u64, bytes: u64) -> Result<Self> {
        if let Some(gpu) = device.gpu().filter(|_| bytes > 0) {
            gpu.check_owns(address)?;
        }
        Memory::register(address, bytes, Owner::User(device.gpu())).map(Self::whole)
    }

    /// The part of `bytes` that starts at `offset`.
    pub fn slice(&self, offset: u64, bytes: u64) -> Result<Self> {
        if offset.checked_add(bytes).is_none_or(|end| end > self.bytes) {
            return Err(Error::Invalid(format!(
                "{bytes} bytes at offset {offset} exceed a buffer of {}",
                self.bytes
            )));
        }
        Ok(Self { memory: self.memory.clone(), offset: self.offset + offset, bytes })
    }

    /// Its length.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Its address on its device.
    pub fn address(&self) -> u64 {
        self.memory.address + self.offset
    }

    pub(crate) fn memory(&self) -> (&Arc<Memory>, u64) {
        (&self.memory, self.offset)
    }

    /// The GPU that holds it. Host memory has none.
    pub(crate) fn ordinal(&self) -> Option<u32> {
        self.memory.gpu().map(|gpu| gpu.ordinal)
    }
}

impl Reservation {
    pub fn add(&mut self, buffer: &Buffer, access: Access) -> Result<()> {
        let Buffer { memory, offset, bytes } = buffer;
        if !memory.reserved.try_add(self.holder, *offset..offset + bytes, access) {
            return Err(Error::Invalid(format!(
                "the buffer of {buffer:?} is in use: synchronize the stream that uses it or, after an abort, drop \
                 that communicator and its operations on all ranks"
            )));
        }
        self.memories.entry(memory.handle).or_insert_with(|| memory.clone());
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.memories.values().for_each(|memory| memory.reserved.remove(self.holder));
    }
}

impl std::fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let place = super::place_name(self.ordinal());
        write!(formatter, "{} bytes at {:#x} on {place}", self.bytes, self.address())
    }
}
