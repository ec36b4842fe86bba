//! Lends memory to the other processes of this machine, over a socket that has no file.
//!
//! A borrower sends a handle, which holds this process's secret. It gets a descriptor of host memory, or CUDA's
//! name for GPU memory. The loan lasts until the borrower closes the connection, or dies.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::OnceLock;
use std::time::Duration;

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use sendfd::{RecvWithFd, SendWithFd};
use tokio::io::AsyncReadExt;

use super::cuda::IpcName;
use super::{Handle, Memory};
use crate::error::{Error, Result};

/// How long either side waits for the other's one message.
const PATIENCE: Duration = Duration::from_secs(60);

static STARTED: OnceLock<Result<()>> = OnceLock::new();

/// What a borrower gets.
pub enum Loan {
    /// The kernel keeps it for as long as anyone maps it.
    Host(OwnedFd),
    /// The lender would reuse it if `lease` were closed.
    Gpu { name: IpcName, bytes: u64, lease: UnixStream },
}

/// How an allocation can be lent.
pub enum Offer<'a> {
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

/// Starts lending, if that has not been done. Host buffers that are allocated from now on can be lent.
pub fn start() -> Result<()> {
    let start = || -> io::Result<()> {
        let listener = UnixListener::bind_addr(&address(Handle::own_process().map_err(io::Error::other)?)?)?;
        listener.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = runtime.block_on(async { tokio::net::UnixListener::from_std(listener) })?;
        std::thread::Builder::new()
            .name("collbench-lender".into())
            .spawn(move || runtime.block_on(serve(listener)))?;
        Ok(())
    };
    STARTED
        .get_or_init(|| start().map_err(|cause| Error::failed("offering memory to other processes", cause)))
        .clone()
}

pub fn has_started() -> bool {
    matches!(STARTED.get(), Some(Ok(())))
}

fn address(process: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("collbench-{process:016x}"))
}

async fn serve(listener: tokio::net::UnixListener) {
    loop {
        match listener.accept().await {
            Ok((borrower, _)) => drop(tokio::spawn(lend(borrower))),
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

/// A request that cannot be met gets no reply.
async fn lend(mut borrower: tokio::net::UnixStream) -> io::Result<()> {
    let mut handle = Handle::zeroed();
    tokio::time::timeout(PATIENCE, borrower.read_exact(bytes_of_mut(&mut handle))).await??;
    let memory = Memory::find(handle).ok_or(io::ErrorKind::NotFound)?;
    let (name, descriptors) = match memory.offer().map_err(io::Error::other)? {
        Offer::Host(file) => (IpcName::zeroed(), vec![file.as_raw_fd()]),
        Offer::Gpu(name) => (name, Vec::new()),
    };
    let borrower = borrower.into_std()?;
    borrower.send_with_fd(bytes_of(&Reply { bytes: memory.bytes(), name }), &descriptors)?;
    tokio::net::UnixStream::from_std(borrower)?.read_u8().await.map(drop)
}

pub fn borrow(handle: Handle) -> io::Result<Loan> {
    let mut lender = UnixStream::connect_addr(&address(handle.process())?)?;
    lender.set_read_timeout(Some(PATIENCE))?;
    lender.write_all(bytes_of(&handle))?;
    let (mut reply, mut descriptors) = (Reply::zeroed(), [-1]);
    let (bytes, received) = loop {
        match lender.recv_with_fd(bytes_of_mut(&mut reply), &mut descriptors) {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            outcome => break outcome?,
        }
    };
    if bytes == 0 {
        return Err(io::Error::other("its owner has freed it, or cannot share it"));
    }
    if received == 1 {
        // SAFETY: the kernel has just made this descriptor for us.
        return Ok(Loan::Host(unsafe { OwnedFd::from_raw_fd(descriptors[0]) }));
    }
    lender.read_exact(&mut bytes_of_mut(&mut reply)[bytes..])?;
    Ok(Loan::Gpu { name: reply.name, bytes: reply.bytes, lease: lender })
}
