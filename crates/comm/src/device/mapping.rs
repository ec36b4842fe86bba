//! Pages of host memory: private ones, or those of a file that has no name, which other processes can map.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

/// Its pages are zero at first, and take no room until they are touched. Most of a FIFO never is.
pub struct Mapping {
    pub address: u64,
    /// At least 1.
    pub bytes: u64,
    /// Kept only by the process that made it, in order to export it.
    pub file: Option<OwnedFd>,
}

impl Mapping {
    pub fn private(bytes: u64) -> io::Result<Self> {
        Self::map(bytes.max(1), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)
    }

    /// Nothing of it outlives the last process that maps it, and the size of `/dev/shm` does not limit it.
    pub fn shareable(bytes: u64) -> io::Result<Self> {
        // SAFETY: the name ends in a zero, and a descriptor that comes back is new.
        let file = unsafe {
            match libc::memfd_create(c"collbench".as_ptr(), libc::MFD_CLOEXEC) {
                -1 => return Err(io::Error::last_os_error()),
                descriptor => File::from_raw_fd(descriptor),
            }
        };
        file.set_len(bytes.max(1))?;
        let mut mapping = Self::of_file(&file)?;
        mapping.file = Some(file.into());
        Ok(mapping)
    }

    pub fn of_file(file: &File) -> io::Result<Self> {
        Self::map(file.metadata()?.len(), libc::MAP_SHARED, file.as_raw_fd())
    }

    fn map(bytes: u64, flags: i32, descriptor: i32) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a mapping at an address of the kernel's choice affects no existing memory.
        match unsafe { libc::mmap(std::ptr::null_mut(), bytes as usize, access, flags, descriptor, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            address => Ok(Self { address: address as u64, bytes, file: None }),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `map` returned this range, and nothing refers to it any more.
        unsafe { libc::munmap(self.address as *mut _, self.bytes as usize) };
    }
}
