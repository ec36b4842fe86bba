//! Exports memory to the other processes of this machine, over a socket that has no file.
//!
//! An importer sends a handle, which holds this process's secret. It gets a descriptor of host memory, or CUDA's
//! name for GPU memory. The import lasts until the importer closes the connection, or dies.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::OnceLock;
use std::time::Duration;

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use collbench_core::{Error, Result};
use sendfd::{RecvWithFd, SendWithFd};
use tokio::io::AsyncReadExt;

use super::cuda::IpcName;
use super::{Handle, Memory};

/// How long either side waits for the other's one message.
const PATIENCE: Duration = Duration::from_secs(60);

static STARTED: OnceLock<Result<()>> = OnceLock::new();

/// What an importer gets.
pub(super) enum Import {
    /// The kernel keeps it for as long as anyone maps it.
    Host(OwnedFd),
    /// The exporter would reuse it if `connection` were closed.
    Gpu { name: IpcName, bytes: u64, connection: UnixStream },
}

/// How an allocation can be exported.
pub(super) enum Export<'a> {
    Host(&'a OwnedFd),
    Gpu(IpcName),
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Reply {
    bytes: u64,
    /// Unused if a descriptor comes with the reply.
    name: IpcName,
}

/// Starts exporting, if that has not been done. Host buffers that are allocated from now on can be exported.
pub fn start() -> Result<()> {
    let start = || -> io::Result<()> {
        let listener = UnixListener::bind_addr(&address(Handle::own_process().map_err(io::Error::other)?)?)?;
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

pub(super) fn has_started() -> bool {
    matches!(STARTED.get(), Some(Ok(())))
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
    let mut handle = Handle::zeroed();
    tokio::time::timeout(PATIENCE, importer.read_exact(bytes_of_mut(&mut handle))).await??;
    let memory = Memory::find(handle).ok_or(io::ErrorKind::NotFound)?;
    let (name, descriptors) = match memory.export().map_err(io::Error::other)? {
        Export::Host(file) => (IpcName::zeroed(), vec![file.as_raw_fd()]),
        Export::Gpu(name) => (name, Vec::new()),
    };
    let importer = importer.into_std()?;
    importer.send_with_fd(bytes_of(&Reply { bytes: memory.bytes(), name }), &descriptors)?;
    tokio::net::UnixStream::from_std(importer)?.read_u8().await.map(drop)
}

pub(super) fn import(handle: Handle) -> io::Result<Import> {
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
        return Ok(Import::Host(unsafe { OwnedFd::from_raw_fd(descriptors[0]) }));
    }
    exporter.read_exact(&mut bytes_of_mut(&mut reply)[bytes..])?;
    Ok(Import::Gpu { name: reply.name, bytes: reply.bytes, connection: exporter })
}
