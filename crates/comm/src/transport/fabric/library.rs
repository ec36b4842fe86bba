//! Loads libfabric at run time, and asks it which endpoints it can make.

use std::ffi::{CStr, CString, c_char, c_int};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use collbench_core::{Error, Result};

use super::abi::{self, Api, Info};
use crate::device::libraries::load;

const FILE: &str = "libfabric.so.1";

/// It is never unloaded.
pub struct Library {
    pub(super) api: &'static Api,
    version: u32,
}

/// One way to make an endpoint: a provider, an adapter and an address.
pub struct Entry {
    pub(super) library: &'static Library,
    pub(super) raw: *mut Info,
}

// SAFETY: it is a copy of our own, which nothing changes once it has been made.
unsafe impl Send for Entry {}
// SAFETY: as for `Send`.
unsafe impl Sync for Entry {}

/// What is asked of an endpoint beyond messages and RDMA writes.
#[derive(Clone, Copy, Default)]
pub struct Requirements<'a> {
    pub provider: Option<&'a str>,
    /// The address to which it is bound.
    pub source: Option<IpAddr>,
    /// That a message never overtakes an earlier write.
    pub ordered: bool,
    pub gpu_memory: bool,
}

impl Library {
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: LazyLock<Result<Library>> = LazyLock::new(|| keeping_signal_handlers(Library::load));
        LIBRARY.as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let advice = "Install libfabric (libfabric1 in Debian), or add its folder to LD_LIBRARY_PATH";
        // SAFETY: it is the libfabric that the user has installed.
        let library = unsafe { load(Path::new(FILE)) }
            .map_err(|cause| Error::Unsupported(format!("{cause}. {advice}")))?;
        // Even one that turns out to be useless stays loaded, since it may have started threads.
        // SAFETY: the declarations are those of `rdma/fabric.h`.
        let api = Box::leak(Box::new(unsafe { Api::new(library)? }));
        // SAFETY: it takes no argument.
        let loaded = Self { version: unsafe { (api.fi_version)() }, api };
        if loaded.version < abi::OLDEST_VERSION {
            let [found, oldest] = [loaded.version, abi::OLDEST_VERSION].map(version_name);
            return Err(Error::Unsupported(format!("libfabric {found} is older than {oldest}")));
        }
        // The first question loads the providers that are libraries of their own.
        loaded.ask(Requirements::default()).map(|list| loaded.free(list))?;
        Ok(loaded)
    }

    pub fn version(&self) -> String {
        version_name(self.version)
    }

    /// The entries that `FI_PROVIDER` admits, best first.
    pub fn entries(&'static self, requirements: Requirements) -> Result<Vec<Entry>> {
        let (list, mut entries) = (self.ask(requirements)?, Vec::new());
        let mut next = list;
        while !next.is_null() {
            // SAFETY: it is a member of the list, which is freed only afterwards.
            let (raw, later) = unsafe { ((self.api.fi_dupinfo)(next), (*next).next) };
            entries.extend((!raw.is_null()).then(|| Entry { library: self, raw }));
            next = later;
        }
        self.free(list);
        Ok(entries)
    }

    /// A list that must be freed. It is null if nothing suits.
    fn ask(&self, requirements: Requirements) -> Result<*mut Info> {
        let provider = requirements.provider.map(CString::new).transpose();
        let provider = provider.map_err(|cause| Error::invalid("the provider's name", cause))?;
        let source = requirements.source.and_then(|address| CString::new(address.to_string()).ok());
        let (node, flags) =
            source.as_ref().map_or((null(), 0), |it| (it.as_ptr(), abi::FI_SOURCE | abi::FI_NUMERICHOST));
        // SAFETY: given nothing to copy, it allocates empty hints.
        let hints = unsafe { (self.api.fi_dupinfo)(null()).as_mut() };
        let hints = hints.ok_or_else(|| Error::Failed("fi_dupinfo has no memory".into()))?;
        hints.caps = abi::FI_MSG | abi::FI_SEND | abi::FI_RECV | abi::FI_REMOTE_COMM;
        hints.caps |= abi::FI_RMA | abi::FI_WRITE | abi::FI_REMOTE_WRITE;
        hints.caps |= if requirements.gpu_memory { abi::FI_HMEM } else { 0 };
        hints.mode = abi::FI_CONTEXT | abi::FI_CONTEXT2;
        let (mut list, version) = (null_mut(), self.version.min(abi::VERSION));
        // SAFETY: the hints come with all their parts, and freeing them frees the name with the C library.
        let code = unsafe {
            let (domain, order) =
                (&mut *hints.domain_attr, if requirements.ordered { abi::FI_ORDER_SAW } else { 0 });
            ((*hints.tx_attr).msg_order, (*hints.rx_attr).msg_order) = (order, order);
            (*hints.ep_attr).r#type = abi::FI_EP_RDM;
            (*hints.fabric_attr).prov_name = provider.map_or(null_mut(), |name| libc::strdup(name.as_ptr()));
            (domain.threading, domain.data_progress) = (abi::FI_THREAD_DOMAIN, abi::FI_PROGRESS_MANUAL);
            domain.resource_mgmt = abi::FI_RM_ENABLED;
            // These are the rules of registration that we can follow. A provider clears those that it does not need.
            domain.mr_mode = abi::FI_MR_LOCAL | abi::FI_MR_HMEM | abi::FI_MR_ENDPOINT;
            domain.mr_mode |= abi::FI_MR_VIRT_ADDR | abi::FI_MR_ALLOCATED | abi::FI_MR_PROV_KEY;
            (self.api.fi_getinfo)(version, node, null(), flags, hints, &mut list)
        };
        self.free(hints);
        match -code {
            0 => Ok(list),
            abi::FI_ENODATA => Ok(null_mut()),
            number => Err(Error::failed("fi_getinfo", self.describe(number))),
        }
    }

    fn free(&self, list: *mut Info) {
        // SAFETY: callers pass null, or a list of the library's that they are done with.
        unsafe { (self.api.fi_freeinfo)(list) }
    }

    pub(super) fn describe(&self, number: c_int) -> String {
        // SAFETY: any number has a text, which is static.
        unsafe { text((self.api.fi_strerror)(number)) }
    }

    /// Turns a negative result into an error that names the function.
    pub(super) fn check(&self, function: &str, code: c_int) -> io::Result<()> {
        if code < 0 { Err(io::Error::other(format!("{function}: {}", self.describe(-code)))) } else { Ok(()) }
    }
}

impl Entry {
    pub(super) fn info(&self) -> &Info {
        // SAFETY: it lives as long as `self`.
        unsafe { &*self.raw }
    }

    pub(super) fn domain(&self) -> &abi::DomainAttr {
        // SAFETY: `fi_getinfo` fills in every attribute but the NIC's.
        unsafe { &*self.info().domain_attr }
    }

    /// Such as `verbs;ofi_rxm`: the provider that drives the adapter, and then those that are layered over it.
    pub fn provider(&self) -> String {
        // SAFETY: as in `domain`.
        unsafe { text((*self.info().fabric_attr).prov_name) }
    }

    pub fn domain_name(&self) -> String {
        // SAFETY: as in `domain`.
        unsafe { text(self.domain().name) }
    }

    pub fn message_bytes(&self) -> u64 {
        // SAFETY: as in `domain`.
        unsafe { (*self.info().ep_attr).max_msg_size as u64 }
    }

    pub(super) fn receive_queue_length(&self) -> usize {
        // SAFETY: as in `domain`.
        unsafe { (*self.info().rx_attr).size }
    }

    /// The address to which the endpoint would be bound, if that is one of IP's.
    pub fn ip_address(&self) -> Option<IpAddr> {
        let Info { addr_format, src_addr, src_addrlen, .. } = *self.info();
        let is_socket = [abi::FI_SOCKADDR, abi::FI_SOCKADDR_IN, abi::FI_SOCKADDR_IN6].contains(&addr_format);
        // SAFETY: the length is that of the address.
        let bytes = || unsafe { std::slice::from_raw_parts(src_addr.cast::<u8>(), src_addrlen) };
        let bytes = (is_socket && !src_addr.is_null()).then(bytes)?;
        match c_int::from(u16::from_ne_bytes(*bytes.first_chunk()?)) {
            libc::AF_INET => Some(Ipv4Addr::from(*bytes.get(4..)?.first_chunk::<4>()?).into()),
            libc::AF_INET6 => Some(Ipv6Addr::from(*bytes.get(8..)?.first_chunk::<16>()?).into()),
            _ => None,
        }
    }

    pub fn bus_id(&self) -> Option<String> {
        // SAFETY: each pointer is null or valid.
        let bus = unsafe { self.info().nic.as_ref()?.bus_attr.as_ref()? };
        let abi::PciAttr { domain_id, bus_id, device_id, function_id } = bus.attr;
        (bus.bus_type == abi::FI_BUS_PCI)
            .then(|| format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}"))
    }

    pub fn link(&self) -> Option<&abi::LinkAttr> {
        // SAFETY: each pointer is null or valid.
        unsafe { self.info().nic.as_ref()?.link_attr.as_ref() }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.library.free(self.raw);
    }
}

/// # Safety
/// `pointer` must be null or a C string.
pub(super) unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        String::new()
    } else {
        // SAFETY: the caller vouches for it.
        unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
    }
}

fn version_name(version: u32) -> String {
    format!("{}.{}", version >> 16, version & 0xffff)
}

/// The PSM libraries that libfabric may link to take these signals over as they load, and then exit on any of them.
fn keeping_signal_handlers<T>(work: impl FnOnce() -> T) -> T {
    let signals = [libc::SIGINT, libc::SIGTERM, libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGABRT];
    // SAFETY: an action is plain data, and the call only reads the present one.
    let read = |signal| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, null(), &mut action);
        (signal, action)
    };
    let (actions, outcome) = (signals.map(read), work());
    for (signal, action) in actions {
        // SAFETY: it is the action that the signal had a moment ago.
        unsafe { libc::sigaction(signal, &action, null_mut()) };
    }
    outcome
}
