//! libfabric's C interface, as of version 1.18. Most of its functions are inline, and call through tables.
//!
//! What the library allocates is declared only as far as it is used, since later versions add to the ends.

use std::ffi::{c_char, c_int, c_void};

use libc::iovec;

use crate::device::libraries::functions;

pub const OLDEST_VERSION: u32 = 1 << 16 | 11;
/// Asked for an earlier one, EFA's provider leaves RDMA off on the first two generations of its adapters.
pub const VERSION: u32 = 1 << 16 | 18;

/// Options of an endpoint that came with 1.18, so that earlier headers lack them. Each is a `bool`.
pub const FI_OPT_CUDA_API_PERMITTED: c_int = 10;
pub const FI_OPT_EFA_EMULATED_WRITE: c_int = -(0xefa << 16) + 2;

/// Declares constants, and for the tests a list of them under their C names.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)+) => {
        $(pub const $name: $type = $value;)+
        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),+];
    };
}

/// Declares structures, and for the tests each one's C name, fields and offsets. A field whose name starts with `_`
/// stands for any that are not used.
macro_rules! structures {
    ($($name:ident = $c_name:literal { $($field:ident: $type:ty,)+ })+) => {
        $(#[repr(C)] pub struct $name { $(pub $field: $type,)+ })+
        #[cfg(test)]
        pub const FIELDS: &[(&str, &str, usize, usize)] =
            &[$($(($c_name, stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),)+)+];
    };
}

constants! {
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_WRITE: u64 = 1 << 9;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_WRITE: u64 = 1 << 13;
    FI_COMPLETION: u64 = 1 << 24;
    FI_INJECT_COMPLETE: u64 = 1 << 26;
    FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    FI_HMEM: u64 = 1 << 47;
    FI_REMOTE_COMM: u64 = 1 << 52;
    FI_NUMERICHOST: u64 = 1 << 55;
    FI_SOURCE: u64 = 1 << 57;
    FI_CONTEXT2: u64 = 1 << 52;
    FI_CONTEXT: u64 = 1 << 59;
    FI_ORDER_SAW: u64 = 1 << 7;
    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_KEY_NOTAVAIL: u64 = u64::MAX;
    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;
    FI_MR_HMEM: c_int = 1 << 10;
    FI_SOCKADDR: u32 = 1;
    FI_SOCKADDR_IN: u32 = 2;
    FI_SOCKADDR_IN6: u32 = 3;
    FI_EP_RDM: c_int = 3;
    FI_THREAD_DOMAIN: c_int = 3;
    FI_PROGRESS_MANUAL: c_int = 2;
    FI_RM_ENABLED: c_int = 2;
    FI_CQ_FORMAT_CONTEXT: c_int = 1;
    FI_BUS_PCI: c_int = 1;
    FI_LINK_DOWN: c_int = 1;
    FI_HMEM_CUDA: c_int = 1;
    FI_ENABLE: c_int = 6;
    FI_OPT_ENDPOINT: c_int = 0;
    FI_OPT_FI_HMEM_P2P: c_int = 8;
    FI_HMEM_P2P_REQUIRED: c_int = 1;
    FI_EAGAIN: c_int = libc::EAGAIN;
    FI_ENODATA: c_int = libc::ENODATA;
    FI_ENOMEM: c_int = libc::ENOMEM;
    FI_EOPNOTSUPP: c_int = libc::EOPNOTSUPP;
    FI_EAVAIL: c_int = 259;
}

/// Every object starts with a [`Fid`], so a pointer to it stands for the whole.
pub type Raw = *mut Fid;
type Context = *mut c_void;
type Open<A> = unsafe extern "C" fn(Raw, *mut A, *mut Raw, Context) -> c_int;

structures! {
    Info = "fi_info" {
        next: *mut Info,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        _destination_length: usize,
        src_addr: *mut c_void,
        _destination_and_handle: [usize; 2],
        tx_attr: *mut TxAttr,
        rx_attr: *mut RxAttr,
        ep_attr: *mut EpAttr,
        domain_attr: *mut DomainAttr,
        fabric_attr: *mut FabricAttr,
        nic: *mut Nic,
    }
    TxAttr = "fi_tx_attr" {
        _flags: [u64; 3],
        msg_order: u64,
    }
    RxAttr = "fi_rx_attr" {
        _flags: [u64; 3],
        msg_order: u64,
        _order_and_buffering: [u64; 2],
        size: usize,
    }
    EpAttr = "fi_ep_attr" {
        r#type: c_int,
        _protocol: [u32; 2],
        max_msg_size: usize,
    }
    DomainAttr = "fi_domain_attr" {
        _domain: Raw,
        name: *mut c_char,
        threading: c_int,
        _control_progress: c_int,
        data_progress: c_int,
        resource_mgmt: c_int,
        av_type: c_int,
        mr_mode: c_int,
        mr_key_size: usize,
    }
    FabricAttr = "fi_fabric_attr" {
        _fabric_and_name: [usize; 2],
        prov_name: *mut c_char,
    }
    Nic = "fid_nic" {
        fid: Fid,
        _device: usize,
        bus_attr: *mut BusAttr,
        link_attr: *mut LinkAttr,
    }
    BusAttr = "fi_bus_attr" {
        bus_type: c_int,
        attr: PciAttr,
    }
    PciAttr = "fi_pci_attr" {
        domain_id: u16,
        bus_id: u8,
        device_id: u8,
        function_id: u8,
    }
    LinkAttr = "fi_link_attr" {
        _address_and_mtu: [usize; 2],
        speed: usize,
        state: c_int,
    }

    Fid = "fid" {
        _class_and_context: [usize; 2],
        ops: *const FidOps,
    }
    FidOps = "fi_ops" {
        _size: usize,
        close: unsafe extern "C" fn(Raw) -> c_int,
        bind: unsafe extern "C" fn(Raw, Raw, u64) -> c_int,
        control: unsafe extern "C" fn(Raw, c_int, *mut c_void) -> c_int,
    }
    Fabric = "fid_fabric" {
        fid: Fid,
        ops: *const FabricOps,
    }
    FabricOps = "fi_ops_fabric" {
        _size: usize,
        domain: Open<Info>,
    }
    Domain = "fid_domain" {
        fid: Fid,
        ops: *const DomainOps,
        mr: *const MrOps,
    }
    DomainOps = "fi_ops_domain" {
        _size: usize,
        av_open: Open<AvAttr>,
        cq_open: Open<CqAttr>,
        endpoint: Open<Info>,
    }

    MrOps = "fi_ops_mr" {
        _earlier: [usize; 3],
        regattr: unsafe extern "C" fn(Raw, *const MrAttr, u64, *mut Raw) -> c_int,
    }
    MrAttr = "fi_mr_attr" {
        mr_iov: *const iovec,
        iov_count: usize,
        access: u64,
        _offset: u64,
        requested_key: u64,
        _context_and_authorisation: [usize; 3],
        iface: c_int,
        device: u64,
        _later: [u64; 8],
    }
    Mr = "fid_mr" {
        fid: Fid,
        mem_desc: *mut c_void,
        key: u64,
    }

    AvAttr = "fi_av_attr" {
        r#type: c_int,
        _rest: [u64; 5],
    }
    Av = "fid_av" {
        fid: Fid,
        ops: *const AvOps,
    }
    AvOps = "fi_ops_av" {
        _size: usize,
        insert: unsafe extern "C" fn(Raw, *const c_void, usize, *mut u64, u64, Context) -> c_int,
    }

    CqAttr = "fi_cq_attr" {
        size: usize,
        _flags: u64,
        format: c_int,
        _rest: [u32; 5],
    }
    Cq = "fid_cq" {
        fid: Fid,
        ops: *const CqOps,
    }
    CqOps = "fi_ops_cq" {
        _size: usize,
        read: unsafe extern "C" fn(Raw, *mut Context, usize) -> isize,
        _read_from: usize,
        readerr: unsafe extern "C" fn(Raw, *mut CqError, u64) -> isize,
        _waiting: [usize; 3],
        strerror: unsafe extern "C" fn(Raw, c_int, *const c_void, *mut c_char, usize) -> *const c_char,
    }
    CqError = "fi_cq_err_entry" {
        op_context: Context,
        _transfer: [u64; 6],
        err: c_int,
        prov_errno: c_int,
        err_data: *mut c_void,
        _later: [u64; 8],
    }

    Ep = "fid_ep" {
        fid: Fid,
        ops: *const EpOps,
        cm: *const CmOps,
        msg: *const MsgOps,
        rma: *const RmaOps,
    }
    EpOps = "fi_ops_ep" {
        _earlier: [usize; 2],
        getopt: unsafe extern "C" fn(Raw, c_int, c_int, *mut c_void, *mut usize) -> c_int,
        setopt: unsafe extern "C" fn(Raw, c_int, c_int, *const c_void, usize) -> c_int,
    }
    CmOps = "fi_ops_cm" {
        _earlier: [usize; 2],
        getname: unsafe extern "C" fn(Raw, *mut c_void, *mut usize) -> c_int,
    }
    MsgOps = "fi_ops_msg" {
        _size: usize,
        recv: unsafe extern "C" fn(Raw, *mut c_void, usize, *mut c_void, u64, Context) -> isize,
        _between: [usize; 4],
        sendmsg: unsafe extern "C" fn(Raw, *const Msg, u64) -> isize,
    }
    Msg = "fi_msg" {
        msg_iov: *const iovec,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: u64,
        context: Context,
        data: u64,
    }
    RmaOps = "fi_ops_rma" {
        _earlier: [usize; 6],
        writemsg: unsafe extern "C" fn(Raw, *const RmaMsg, u64) -> isize,
    }
    RmaMsg = "fi_msg_rma" {
        msg_iov: *const iovec,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: u64,
        rma_iov: *const RmaIov,
        rma_iov_count: usize,
        context: Context,
        data: u64,
    }
    RmaIov = "fi_rma_iov" {
        addr: u64,
        len: usize,
        key: u64,
    }
}

// The few functions that the library exports.
functions!(Api {
    fn fi_version() -> u32;
    fn fi_getinfo(
        version: u32, node: *const c_char, service: *const c_char, flags: u64,
        hints: *const Info, list: *mut *mut Info
    ) -> c_int;
    fn fi_dupinfo(info: *const Info) -> *mut Info;
    fn fi_freeinfo(list: *mut Info);
    fn fi_fabric(attributes: *mut FabricAttr, fabric: *mut Raw, context: Context) -> c_int;
    fn fi_strerror(number: c_int) -> *const c_char;
});
