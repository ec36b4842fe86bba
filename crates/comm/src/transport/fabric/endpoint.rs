//! A reliable, unconnected endpoint on one adapter, with the memory that is registered there.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use libc::iovec;
use serde::{Deserialize, Serialize};

use super::abi::{self, Raw};
use super::library::{Entry, Library, text};
use crate::device::{Memory, MemoryHandle};
use crate::job::random;

/// The completions that one call takes.
const BATCH: usize = 64;
const MAX_ADDRESS_BYTES: usize = 256;

/// Calls a function in one of an object's tables, with the object as first argument, as libfabric's headers do.
macro_rules! call {
    ($object:expr, $table:ident.$function:ident($($argument:expr),*)) => {
        ((*$object.get().$table).$function)($object.raw(), $($argument),*)
    };
}

/// The fields are in the order in which they must be closed.
pub struct Endpoint {
    ep: Object<abi::Ep>,
    regions: BTreeMap<MemoryHandle, Region>,
    cq: Object<abi::Cq>,
    av: Object<abi::Av>,
    domain: Object<abi::Domain>,
    _fabric: Object<abi::Fabric>,
    library: &'static Library,
    mr_mode: c_int,
    key_mask: u64,
    peers: BTreeMap<Vec<u8>, Peer>,
    /// What peers must be told in order to reach it.
    pub address: Vec<u8>,
    /// Why it cannot reach a GPU's memory without a copy, if it says that it cannot.
    pub gpu_obstacle: Option<String>,
}

// SAFETY: a domain's objects may be used from any one thread at a time, which `&mut self` ensures.
unsafe impl Send for Endpoint {}

/// An open object of the library's.
struct Object<T>(*mut T);

struct Region {
    mr: Object<abi::Mr>,
    memory: Arc<Memory>,
}

/// A peer's number in the endpoint's address vector.
#[derive(Clone, Copy)]
#[cfg_attr(test, derive(Default))]
pub struct Peer(u64);

/// Registered memory, as its own endpoint names it.
#[derive(Clone, Copy)]
pub struct Local {
    pub address: u64,
    descriptor: usize,
}

/// Registered memory, as a peer names it.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[cfg_attr(test, derive(Default))]
pub struct Remote {
    pub address: u64,
    key: u64,
}

/// The address of 64 bytes that belong to the provider while an operation is under way, and that stand for it.
pub type Context = u64;

impl Endpoint {
    /// `operations` is the most that will be under way at once, since a completion queue must not overflow.
    pub fn open(entry: &Entry, operations: usize, gpu_memory: bool) -> io::Result<Self> {
        let (library, attributes) = (entry.library, entry.domain());
        let mut av_attr = abi::AvAttr { r#type: attributes.av_type, _rest: [0; 5] };
        let format = abi::FI_CQ_FORMAT_CONTEXT;
        let mut cq_attr = abi::CqAttr { size: 2 * operations, _flags: 0, format, _rest: [0; 5] };
        let (fabric_attr, none) = (entry.info().fabric_attr, null_mut());
        // SAFETY: each call has an open object, its attributes and an out-pointer, as its manual page asks.
        let mut endpoint = unsafe {
            let fabric: Object<abi::Fabric> =
                library.open("fi_fabric", |out| (library.api.fi_fabric)(fabric_attr, out, none))?;
            let domain: Object<abi::Domain> =
                library.open("fi_domain", |out| call!(fabric, ops.domain(entry.raw, out, none)))?;
            let av = library.open("fi_av_open", |out| call!(domain, ops.av_open(&mut av_attr, out, none)))?;
            let cq = library.open("fi_cq_open", |out| call!(domain, ops.cq_open(&mut cq_attr, out, none)))?;
            Self {
                ep: library.open("fi_endpoint", |out| call!(domain, ops.endpoint(entry.raw, out, none)))?,
                regions: BTreeMap::new(),
                cq,
                av,
                domain,
                _fabric: fabric,
                library,
                mr_mode: attributes.mr_mode,
                key_mask: u64::MAX >> (64 - 8 * attributes.mr_key_size.clamp(1, 8)),
                peers: BTreeMap::new(),
                address: Vec::new(),
                gpu_obstacle: None,
            }
        };
        endpoint.gpu_obstacle = gpu_memory.then(|| endpoint.forbid_gpu_copies()).flatten();
        library.check("fi_ep_bind", endpoint.ep.bind(&endpoint.av, 0))?;
        library.check("fi_ep_bind", endpoint.ep.bind(&endpoint.cq, abi::FI_SEND | abi::FI_RECV))?;
        library.check("fi_enable", endpoint.ep.enable())?;
        endpoint.address = endpoint.name()?;
        Ok(endpoint)
    }

    /// A provider that copied to a GPU could wait for the kernel that is waiting for it. Those that do not know the
    /// options never copy for an RDMA write.
    fn forbid_gpu_copies(&mut self) -> Option<String> {
        let codes = [
            self.set_option(abi::FI_OPT_FI_HMEM_P2P, abi::FI_HMEM_P2P_REQUIRED),
            self.set_option(abi::FI_OPT_CUDA_API_PERMITTED, false),
        ];
        codes.contains(&-abi::FI_EOPNOTSUPP).then(|| "the adapter has no peer-to-peer path to a GPU".into())
    }

    fn set_option<T>(&mut self, option: c_int, value: T) -> c_int {
        let value = std::ptr::from_ref(&value).cast();
        // SAFETY: the length is the value's, which is only read during the call.
        unsafe { call!(self.ep, ops.setopt(abi::FI_OPT_ENDPOINT, option, value, size_of::<T>())) }
    }

    /// Whether an EFA adapter writes to remote memory itself. A provider that is too old to tell never has it do so.
    pub fn has_efa_writes(&mut self) -> bool {
        let (mut is_emulated, mut length) = (1u8, 1);
        let (option, value) = (abi::FI_OPT_EFA_EMULATED_WRITE, (&raw mut is_emulated).cast());
        // SAFETY: the option's value is one byte.
        let code = unsafe { call!(self.ep, ops.getopt(abi::FI_OPT_ENDPOINT, option, value, &mut length)) };
        code == 0 && is_emulated == 0
    }

    fn name(&mut self) -> io::Result<Vec<u8>> {
        let (mut name, mut length) = (vec![0u8; MAX_ADDRESS_BYTES], MAX_ADDRESS_BYTES);
        // SAFETY: the length is the buffer's.
        let code = unsafe { call!(self.ep, cm.getname(name.as_mut_ptr().cast(), &mut length)) };
        name.truncate(length);
        self.library.check("fi_getname", code).map(|()| name)
    }

    pub fn peer(&mut self, address: &[u8]) -> io::Result<Peer> {
        if let Some(&known) = self.peers.get(address) {
            return Ok(known);
        } else if address.len() != self.address.len() {
            return Err(io::Error::other("the two adapters have addresses of different kinds"));
        }
        let mut number = 0;
        // SAFETY: there is one address, of the length that this endpoint's kind has, and room for one number.
        let inserted =
            unsafe { call!(self.av, ops.insert(address.as_ptr().cast(), 1, &mut number, 0, null_mut())) };
        self.library.check("fi_av_insert", if inserted == 0 { -libc::EINVAL } else { inserted })?;
        Ok(*self.peers.entry(address.into()).or_insert(Peer(number)))
    }

    /// Registers a whole allocation for `access`, unless that has been done. It stays so until it is released.
    pub fn register(&mut self, memory: &Arc<Memory>, access: u64) -> io::Result<(Local, Remote)> {
        if !self.regions.contains_key(&memory.handle()) {
            let region = Region { mr: self.open_region(memory, access)?, memory: memory.clone() };
            self.regions.insert(memory.handle(), region);
        }
        let mr = self.regions[&memory.handle()].mr.get();
        let address = if self.mr_mode & abi::FI_MR_VIRT_ADDR == 0 { 0 } else { memory.address() };
        Ok((
            Local { address: memory.address(), descriptor: mr.mem_desc as usize },
            Remote { address, key: mr.key },
        ))
    }

    fn open_region(&mut self, memory: &Memory, access: u64) -> io::Result<Object<abi::Mr>> {
        let range = iovec { iov_base: memory.address() as *mut c_void, iov_len: memory.bytes() as usize };
        let attributes = abi::MrAttr {
            mr_iov: &range,
            iov_count: 1,
            access,
            _offset: 0,
            // Where we choose the key, it is all that keeps a stranger from writing.
            requested_key: random::<u64>().map_err(io::Error::other)? & self.key_mask,
            _context_and_authorisation: [0; 3],
            iface: memory.gpu().map_or(0, |_| abi::FI_HMEM_CUDA),
            device: memory.gpu().map_or(Ok(0), |gpu| gpu.bind_for_rdma()).map_err(io::Error::other)?,
            _later: [0; 8],
        };
        let (library, domain, mut code) = (self.library, &self.domain, 0);
        // SAFETY: the range is one allocation, which the region will keep alive.
        let opened: io::Result<Object<abi::Mr>> = unsafe {
            library.open("fi_mr_regattr", |out| {
                code = call!(domain, mr.regattr(&attributes, 0, out));
                code
            })
        };
        let advice = if code == -abi::FI_ENOMEM { ". RDMA needs `ulimit -l unlimited`" } else { "" };
        let mr = opened.map_err(|cause| {
            io::Error::other(format!("registering {} bytes: {cause}{advice}", memory.bytes()))
        })?;
        if self.mr_mode & abi::FI_MR_ENDPOINT != 0 {
            library.check("fi_mr_bind", mr.bind(&self.ep, 0))?;
            library.check("fi_mr_enable", mr.enable())?;
        }
        if access & abi::FI_REMOTE_WRITE != 0 && mr.get().key == abi::FI_KEY_NOTAVAIL {
            return Err(io::Error::other("fi_mr_key: the provider gave no key"));
        }
        Ok(mr)
    }

    pub fn registered(&self) -> impl Iterator<Item = &Arc<Memory>> {
        self.regions.values().map(|region| &region.memory)
    }

    /// No operation may be using the memory.
    pub fn release(&mut self, memory: MemoryHandle) {
        self.regions.remove(&memory);
    }

    /// Posts a buffer for one message from any peer. Like the two that follow, it says false if it must be tried again.
    ///
    /// # Safety
    /// The bytes must lie in their registration. They and the context must be left alone until the completion.
    pub unsafe fn receive(&mut self, into: Local, bytes: usize, context: Context) -> io::Result<bool> {
        let (start, descriptor, any) = (into.address as _, into.descriptor as _, abi::FI_ADDR_UNSPEC);
        // SAFETY: the caller vouches for the memory.
        let code = unsafe { call!(self.ep, msg.recv(start, bytes, descriptor, any, context as _)) };
        self.was_posted("fi_recv", code)
    }

    /// Its completion says only that the bytes may be used again.
    ///
    /// # Safety
    /// As for [`Endpoint::receive`].
    pub unsafe fn send(
        &mut self,
        from: Local,
        bytes: usize,
        peer: Peer,
        context: Context,
    ) -> io::Result<bool> {
        let (range, mut descriptor) = from.range(bytes);
        let (desc, context) = (&raw mut descriptor, context as _);
        let message = abi::Msg { msg_iov: &range, desc, iov_count: 1, addr: peer.0, context, data: 0 };
        let flags = abi::FI_COMPLETION | abi::FI_INJECT_COMPLETE;
        // SAFETY: the caller vouches for the memory, and the rest is needed only during the call.
        self.was_posted("fi_sendmsg", unsafe { call!(self.ep, msg.sendmsg(&message, flags)) })
    }

    /// With `is_confirmed`, its completion says that the peer can see the bytes.
    ///
    /// # Safety
    /// As for [`Endpoint::receive`].
    pub unsafe fn write(
        &mut self,
        (from, bytes): (Local, usize),
        (peer, to): (Peer, Remote),
        is_confirmed: bool,
        context: Context,
    ) -> io::Result<bool> {
        let (range, mut descriptor) = from.range(bytes);
        let message = abi::RmaMsg {
            msg_iov: &range,
            desc: &mut descriptor,
            iov_count: 1,
            addr: peer.0,
            rma_iov: &abi::RmaIov { addr: to.address, len: bytes, key: to.key },
            rma_iov_count: 1,
            context: context as _,
            data: 0,
        };
        let flags = abi::FI_COMPLETION
            | if is_confirmed { abi::FI_DELIVERY_COMPLETE } else { abi::FI_INJECT_COMPLETE };
        // SAFETY: as in `send`.
        self.was_posted("fi_writemsg", unsafe { call!(self.ep, rma.writemsg(&message, flags)) })
    }

    fn was_posted(&self, function: &str, code: isize) -> io::Result<bool> {
        if code == -abi::FI_EAGAIN as isize {
            Ok(false)
        } else {
            self.library.check(function, code as c_int).map(|()| true)
        }
    }

    /// Lets the provider make progress, and reports the operations that have ended. The context of a failure may be 0.
    pub fn poll(&mut self, mut report: impl FnMut(Context, io::Result<()>)) -> io::Result<()> {
        let mut contexts = [null_mut(); BATCH];
        // SAFETY: in this queue's format an entry is a context, and there is room for that many.
        let count = unsafe { call!(self.cq, ops.read(contexts.as_mut_ptr(), BATCH)) };
        match -count as c_int {
            abi::FI_EAGAIN => {}
            abi::FI_EAVAIL => {
                self.failure()?.into_iter().for_each(|(context, cause)| report(context, Err(cause)))
            }
            number => {
                self.library.check("fi_cq_read", -number)?;
                contexts[..count as usize].iter().for_each(|&context| report(context as Context, Ok(())));
            }
        }
        Ok(())
    }

    fn failure(&mut self) -> io::Result<Option<(Context, io::Error)>> {
        // SAFETY: an entry is plain data. A zeroed one has the provider keep the details, until the queue is next read.
        unsafe {
            let (mut entry, mut buffer) = (std::mem::zeroed::<abi::CqError>(), [0; 256]);
            if !self.was_posted("fi_cq_readerr", call!(self.cq, ops.readerr(&mut entry, 0)))? {
                return Ok(None);
            }
            let mut cause = self.library.describe(entry.err);
            if entry.prov_errno != 0 {
                let (start, length) = (buffer.as_mut_ptr(), buffer.len() - 1);
                let detail =
                    text(call!(self.cq, ops.strerror(entry.prov_errno, entry.err_data, start, length)));
                cause = if detail == cause { cause } else { format!("{cause} ({detail})") };
            }
            Ok(Some((entry.op_context as Context, io::Error::other(cause))))
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if self.mr_mode & abi::FI_MR_ENDPOINT != 0 {
            // A region that is bound to the endpoint is closed first, but its memory must outlive the operations.
            self.regions.values_mut().for_each(|region| region.mr.close());
        }
    }
}

impl Local {
    pub fn at(self, offset: u64) -> Self {
        Self { address: self.address + offset, ..self }
    }

    fn range(self, bytes: usize) -> (iovec, *mut c_void) {
        (iovec { iov_base: self.address as *mut c_void, iov_len: bytes }, self.descriptor as *mut c_void)
    }
}

impl Remote {
    /// Both numbers are the peer's. Its provider refuses a write that misses the registration.
    pub fn at(self, offset: u64) -> Self {
        Self { address: self.address.wrapping_add(offset), ..self }
    }
}

impl Library {
    /// # Safety
    /// When it succeeds, `open` must have written a pointer to a new object of type `T`.
    unsafe fn open<T>(&self, function: &str, open: impl FnOnce(*mut Raw) -> c_int) -> io::Result<Object<T>> {
        let mut raw = null_mut();
        self.check(function, open(&mut raw)).map(|()| Object(raw.cast()))
    }
}

impl<T> Object<T> {
    fn raw(&self) -> Raw {
        self.0.cast()
    }

    fn get(&self) -> &T {
        // SAFETY: the object is open, since only a drop closes it.
        unsafe { &*self.0 }
    }

    fn bind<U>(&self, other: &Object<U>, flags: u64) -> c_int {
        // SAFETY: both objects are open.
        unsafe { ((*(*self.raw()).ops).bind)(self.raw(), other.raw(), flags) }
    }

    fn enable(&self) -> c_int {
        // SAFETY: the object is open, and the command takes no argument.
        unsafe { ((*(*self.raw()).ops).control)(self.raw(), abi::FI_ENABLE, null_mut()) }
    }

    /// If the provider refuses, the object stays open until the next try.
    fn close(&mut self) {
        // SAFETY: the object is open, and is forgotten once it has been closed.
        if !self.0.is_null() && unsafe { ((*(*self.raw()).ops).close)(self.raw()) } == 0 {
            self.0 = null_mut();
        }
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        self.close();
    }
}
