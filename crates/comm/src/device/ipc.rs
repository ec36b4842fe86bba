//! Exports memory to the other processes of this machine, over a socket that has no file.
//!
//! An importer sends a handle, which holds this process's secret. It gets a descriptor of host memory, or CUDA's
//! name for GPU memory. The import lasts until the importer closes the connection, or dies.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use collbench_core::threads::lock;
use collbench_core::{Error, Result};
use sendfd::{RecvWithFd, SendWithFd};
use tokio::io::AsyncReadExt;

use super::Device;
use super::cuda::{IpcName, Residence};
use super::mapping::Mapping;
use super::memory::{Memory, MemoryHandle, Owner};

/// How long either side waits for the other's one message.
const PATIENCE: Duration = Duration::from_secs(60);

static STARTED: OnceLock<Result<()>> = OnceLock::new();
/// Other processes' allocations that are mapped here.
static IMPORTED: Mutex<BTreeMap<HandleOnDevice, Weak<Memory>>> = Mutex::new(BTreeMap::new());

/// An allocation, and the ordinal of the GPU for which it was mapped.
type HandleOnDevice = (MemoryHandle, Option<u32>);

/// What an importer gets.
enum Import {
    /// The kernel keeps it for as long as anyone maps it.
    Host(File),
    /// The exporter would reuse it if the connection were closed.
    Gpu(Reply, UnixStream),
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Reply {
    bytes: u64,
    /// The allocation and the place in it. Both are unused if a descriptor comes with the reply.
    name: IpcName,
    offset: u64,
}

/// Starts exporting, if that has not been done. Host buffers that are allocated from now on can be exported.
pub fn start() -> Result<()> {
    let start = || -> io::Result<()> {
        let listener =
            UnixListener::bind_addr(&address(MemoryHandle::own_process().map_err(io::Error::other)?)?)?;
        listener.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = runtime.block_on(async { tokio::net::UnixListener::from_std(listener) })?;
        std::thread::Builder::new()
            .name("collbench-ipc".into())
            .spawn(move || runtime.block_on(serve(listener)))?;
        Ok(())
    };
    STARTED
        .get_or_init(|| start().map_err(|cause| Error::failed("offering memory to other processes", cause)))
        .clone()
}

impl Memory {
    /// The device's own memory, which other processes can import if this one exports. All GPU memory is such.
    pub(super) fn for_buffer(device: &Device, bytes: u64) -> Result<Arc<Self>> {
        if device.gpu().is_none() && matches!(STARTED.get(), Some(Ok(()))) {
            Self::exportable(device, bytes)
        } else {
            Self::on(device, bytes)
        }
    }

    /// A peer's allocation, where `device` can address it. The peer may be another process of this machine.
    pub fn import(handle: MemoryHandle, device: &Device) -> Result<Arc<Self>> {
        if handle.process() == MemoryHandle::own_process()? {
            return Self::find(handle)
                .ok_or_else(|| Error::Failed("a peer freed memory that it had offered".into()));
        }
        let (mut imported, key) = (lock(&IMPORTED), (handle, device.ordinal()));
        if let Some(memory) = imported.get(&key).and_then(Weak::upgrade) {
            return Ok(memory);
        }
        let memory = Self::import_from_process(handle, device)?;
        imported.retain(|_, memory| memory.strong_count() > 0);
        imported.insert(key, Arc::downgrade(&memory));
        Ok(memory)
    }

    fn import_from_process(handle: MemoryHandle, device: &Device) -> Result<Arc<Self>> {
        let failure = |cause| Error::failed("mapping another process's memory", cause);
        match (request(handle).map_err(failure)?, device.gpu()) {
            (Import::Host(file), _) => {
                let pages = Mapping::of_file(&file).map_err(failure)?;
                let bytes = pages.bytes;
                Self::of_pages(device, pages, bytes)
            }
            (Import::Gpu(Reply { name, offset, bytes }, connection), Some(gpu)) => {
                let attached = gpu.import(name, connection)?;
                Self::register(attached.address + offset, bytes, Owner::Imported(attached))
            }
            (Import::Gpu(..), None) => {
                Err(Error::Invalid("a rank on the host cannot address GPU memory".into()))
            }
        }
    }
}

fn address(process: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("collbench-{process:016x}"))
}

async fn serve(listener: tokio::net::UnixListener) {
    loop {
        match listener.accept().await {
            Ok((importer, _)) => drop(tokio::spawn(export(importer))),
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

/// A request that cannot be met gets no reply.
async fn export(mut importer: tokio::net::UnixStream) -> io::Result<()> {
    let mut handle = MemoryHandle::zeroed();
    tokio::time::timeout(PATIENCE, importer.read_exact(bytes_of_mut(&mut handle))).await??;
    let memory = Memory::find(handle).ok_or(io::ErrorKind::NotFound)?;
    let ((name, offset), descriptors) = match &memory.owner {
        Owner::Mapping { pages, .. } => {
            ((IpcName::zeroed(), 0), vec![pages.file.as_ref().ok_or(io::ErrorKind::Unsupported)?.as_raw_fd()])
        }
        Owner::Gpu(gpu, Residence::Device) | Owner::User(Some(gpu)) => {
            (gpu.export(memory.address()).map_err(io::Error::other)?, Vec::new())
        }
        _ => return Err(io::ErrorKind::Unsupported.into()),
    };
    let importer = importer.into_std()?;
    importer.send_with_fd(bytes_of(&Reply { bytes: memory.bytes(), name, offset }), &descriptors)?;
    tokio::net::UnixStream::from_std(importer)?.read_u8().await.map(drop)
}

fn request(handle: MemoryHandle) -> io::Result<Import> {
    let mut exporter = UnixStream::connect_addr(&address(handle.process())?)?;
    exporter.set_read_timeout(Some(PATIENCE))?;
    exporter.write_all(bytes_of(&handle))?;
    let (mut reply, mut descriptors) = (Reply::zeroed(), [-1]);
    let (bytes, received) = loop {
        match exporter.recv_with_fd(bytes_of_mut(&mut reply), &mut descriptors) {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            outcome => break outcome?,
        }
    };
    if bytes == 0 {
        return Err(io::Error::other("its owner has freed it, or cannot share it"));
    }
    if received == 1 {
        // SAFETY: the kernel has just made this descriptor for us.
        return Ok(Import::Host(unsafe { File::from_raw_fd(descriptors[0]) }));
    }
    exporter.read_exact(&mut bytes_of_mut(&mut reply)[bytes..])?;
    Ok(Import::Gpu(reply, exporter))
}
