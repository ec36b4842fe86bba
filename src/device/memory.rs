//! Allocations on the host or a GPU, the handles by which ranks share them, and users' views of them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use serde::{Deserialize, Serialize};

use super::Device;
use super::cuda::{Gpu, Residence};
use crate::error::{Error, Result};
use crate::lock;

/// Every live allocation, so that a rank can turn a peer's handle into a reference that keeps it alive.
static LIVE: Mutex<BTreeMap<u64, Weak<Memory>>> = Mutex::new(BTreeMap::new());

/// One allocation, zeroed at first and aligned to at least 256 bytes.
pub struct Memory {
    handle: Handle,
    address: u64,
    bytes: u64,
    owner: Owner,
}

enum Owner {
    Mapping,
    Gpu(&'static Gpu, Residence),
    /// The user's own memory, on this GPU or on the host.
    User(Option<&'static Gpu>),
}

/// Names an allocation to another rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handle(u64);

/// A range of a device's memory. Clones and slices share the allocation, and keep it alive.
#[derive(Clone)]
pub struct Buffer {
    memory: Arc<Memory>,
    offset: u64,
    bytes: u64,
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

    fn allocate(device: &Device, residence: Residence, bytes: u64) -> Result<Arc<Self>> {
        Ok(match device.gpu() {
            Some(gpu) => Self::register(gpu.allocate(residence, bytes)?, bytes, Owner::Gpu(gpu, residence)),
            None => Self::register(map(bytes)?, bytes, Owner::Mapping),
        })
    }

    fn register(address: u64, bytes: u64, owner: Owner) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let handle = Handle(NEXT.fetch_add(1, Ordering::Relaxed));
        let memory = Arc::new(Self { handle, address, bytes, owner });
        lock(&LIVE).insert(handle.0, Arc::downgrade(&memory));
        memory
    }

    pub fn handle(&self) -> Handle {
        self.handle
    }

    pub fn import(handle: Handle) -> Result<Arc<Self>> {
        let found = lock(&LIVE).get(&handle.0).and_then(Weak::upgrade);
        found.ok_or_else(|| Error::Failed("a peer freed memory that it had offered".into()))
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The GPU that holds it, if the host cannot address it.
    fn gpu(&self) -> Option<&'static Gpu> {
        match self.owner {
            Owner::Gpu(gpu, Residence::Device) | Owner::User(Some(gpu)) => Some(gpu),
            _ => None,
        }
    }

    /// The word at `offset` of host memory.
    pub fn word(&self, offset: u64) -> &AtomicU64 {
        assert!(self.gpu().is_none() && offset.is_multiple_of(8) && offset + 8 <= self.bytes);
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
        lock(&LIVE).remove(&self.handle.0);
        match self.owner {
            // SAFETY: `map` returned this range, and nothing refers to it any more.
            Owner::Mapping => _ = unsafe { libc::munmap(self.address as *mut _, self.bytes.max(1) as usize) },
            Owner::Gpu(gpu, residence) => gpu.release(residence, self.address, self.bytes),
            Owner::User(_) => {}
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
    pub unsafe fn from_raw(device: &Device, address: u64, bytes: u64) -> Result<Self> {
        if let Some(gpu) = device.gpu().filter(|_| bytes > 0) {
            gpu.check_owns(address)?;
        }
        Ok(Self::whole(Memory::register(address, bytes, Owner::User(device.gpu()))))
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

impl std::fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "{} bytes at {:#x} on {}",
            self.bytes,
            self.address(),
            super::place_name(self.ordinal())
        )
    }
}

/// Fresh zero pages, which take no room until they are touched. Most of a FIFO never is.
fn map(bytes: u64) -> Result<u64> {
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: an anonymous mapping at an address of the kernel's choice affects no existing memory.
    let address = unsafe { libc::mmap(std::ptr::null_mut(), bytes.max(1) as usize, access, flags, -1, 0) };
    if address == libc::MAP_FAILED {
        return Err(Error::failed(
            format!("allocating {bytes} bytes on the host"),
            std::io::Error::last_os_error(),
        ));
    }
    Ok(address as u64)
}

/// What the kernel deems available, or less if the process's control group has a limit.
pub(super) fn free_host_bytes() -> Option<u64> {
    let read = |path| std::fs::read_to_string(path).ok();
    let meminfo = read("/proc/meminfo")?;
    let available = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let available_kib: u64 = available.trim().strip_suffix(" kB")?.parse().ok()?;
    let limit = read("/sys/fs/cgroup/memory.max").and_then(|text| text.trim().parse().ok());
    Some((available_kib << 10).min(limit.unwrap_or(u64::MAX)))
}
