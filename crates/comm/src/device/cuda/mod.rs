//! A GPU through the CUDA driver, which is loaded at run time.

mod caller;
mod clock;
mod compile;
mod cublas;
mod identity;
mod mailbox;
mod nvrtc;
mod pool;
mod rdma;
mod sharing;
mod stream;

use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::sync::{Arc, Mutex, OnceLock};

use collbench_core::threads::lock;
use collbench_core::{Error, Result};
use collbench_topology::Host;
use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use serde::{Deserialize, Serialize};

pub use caller::CallerContext;
pub(crate) use caller::{CallerStream, LaunchOrder};
pub(crate) use compile::KernelVariant;
pub use cublas::Cublas;
pub(crate) use cublas::CublasHandle;
use identity::CuDevice;
pub use identity::{Uuid, identities};
pub(crate) use mailbox::Mailbox;
pub use nvrtc::Nvrtc;
pub(crate) use pool::Residence;
pub(crate) use sharing::{Attached, IpcName};
pub use stream::CudaGraph;
pub(crate) use stream::CudaStream;

/// The kernels use barriers in shared memory, which came with Ampere.
const LEAST_ARCHITECTURE: u32 = 80;

/// An open GPU. Like its primary context, it lasts as long as the process.
pub struct Gpu {
    /// CUDA's number for it in this process.
    pub ordinal: u32,
    /// Its model.
    pub name: String,
    /// The compute capability, as 10 × major + minor.
    pub architecture: u32,
    /// How many streaming multiprocessors it has.
    pub multiprocessors: u32,
    /// The most shared memory that a block may ask for.
    pub(crate) shared_bytes: u32,
    /// Those of its NUMA node.
    pub(crate) cores: Vec<usize>,
    device: CuDevice,
    context: Raw<sys::CUcontext>,
    pool: Mutex<pool::Pool>,
    kernels: Mutex<HashMap<(KernelVariant, &'static str), Loading>>,
    support: OnceLock<Result<Support>>,
    /// It takes the null stream's place once the library runs on other people's streams.
    own_copy_stream: OnceLock<Result<Raw<sys::CUstream>>>,
    clock: Mutex<Option<clock::ClockSamples>>,
    /// Held while the clocks are compared, which must not keep anyone from reading `clock`.
    comparing_clocks: Mutex<()>,
}

/// The first rank to want a kernel loads it, and the others wait here.
type Loading = Arc<OnceLock<Result<Kernel>>>;

/// A loaded kernel. Modules are never unloaded.
#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    function: Raw<sys::CUfunction>,
    overlap: KernelOverlap,
}

/// How a kernel overlaps its neighbours in a stream. All but the first call `wait_for_earlier_kernels`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KernelOverlap {
    None,
    /// It may start once the blocks before it have ended, without waiting for their writes.
    Starts,
    /// It also lets the next kernel start beside it. Two such kernels must fit on the GPU together.
    StartsAndHandsOver,
}

/// The kernels of `kernels/support.cu`.
#[derive(Clone, Copy)]
pub(crate) struct Support {
    pub fill: Kernel,
    pub compare: Kernel,
    pub mark: Kernel,
    post: Kernel,
    hold: Kernel,
    tell_time: Kernel,
}

/// How one GPU reaches another's memory, from the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum PeerAccess {
    /// It may not, by NCCL's P2P level.
    Barred,
    /// It cannot, and the other GPU is hidden from this process.
    Confined,
    /// Without NVSwitch, a GPU has at most eight peers.
    TooManyPeers,
    None,
    /// It does, but the other GPU is hidden from this process, so the kind of link is unknown.
    Unseen,
    Pcie,
    NvLink,
    SameGpu,
}

/// A handle of the driver's.
#[derive(Clone, Copy)]
struct Raw<T>(T);

// SAFETY: the driver's handles may be used from any thread, and the driver does its own locking.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Raw<T> {}

/// Calls the driver, and turns a failure into an error that names the function.
///
/// It must stand in an `unsafe` block, which gives the reason why the arguments are valid.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::device::cuda::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
use driver;

fn check(function: &str, code: sys::CUresult) -> Result<()> {
    let describe = |error: DriverError| error.error_string().map(|text| text.to_string_lossy().into_owned());
    code.result().map_err(|error| Error::failed(function, describe(error).unwrap_or(format!("{code:?}"))))
}

/// Has the driver write one value.
fn query<T>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = std::mem::MaybeUninit::zeroed();
    call(value.as_mut_ptr())?;
    // SAFETY: the call succeeded, and so has written the value.
    Ok(unsafe { value.assume_init() })
}

/// As 1000 × major + 10 × minor.
fn driver_version() -> Result<i32> {
    Gpu::count()?;
    // SAFETY: the driver is loaded, and the argument is an out-pointer.
    query(|out| unsafe { driver!(cuDriverGetVersion(out)) })
}

impl Gpu {
    pub(crate) fn count() -> Result<u32> {
        static COUNT: OnceLock<Result<u32>> = OnceLock::new();
        // SAFETY: loading the driver runs only its own initialisers, and the calls take a flag and an out-pointer.
        let find = || unsafe {
            // cudarc would panic.
            if !sys::is_culib_present() {
                return Err(Error::Unsupported("no CUDA driver (libcuda.so.1) was found".into()));
            }
            let count = driver!(cuInit(0)).and_then(|()| query(|out| driver!(cuDeviceGetCount(out))));
            match count
                .map_err(|cause| Error::Unsupported(format!("the CUDA driver found no GPU ({cause})")))?
            {
                0 => Err(Error::Unsupported("the CUDA driver found no GPU".into())),
                count => Ok(count as u32),
            }
        };
        COUNT.get_or_init(find).clone()
    }

    /// The CUDA version that the driver supports, such as `13.0`.
    pub fn driver_version() -> Result<String> {
        let version = driver_version()?;
        Ok(format!("{}.{}", version / 1000, version % 1000 / 10))
    }

    pub(crate) fn open(ordinal: u32) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<u32, &'static Gpu>> = Mutex::new(BTreeMap::new());
        let count = Self::count()?;
        if ordinal >= count {
            return Err(Error::Invalid(format!("there is no GPU {ordinal}: the last is {}", count - 1)));
        }
        let mut open = lock(&OPEN);
        if let Some(gpu) = open.get(&ordinal) {
            return Ok(gpu);
        }
        let gpu = Self::describe(ordinal)?;
        if gpu.architecture < LEAST_ARCHITECTURE {
            return Err(Error::Unsupported(format!("GPU {ordinal} ({}) is older than Ampere", gpu.name)));
        }
        Ok(open.entry(ordinal).or_insert(Box::leak(Box::new(gpu))))
    }

    fn describe(ordinal: u32) -> Result<Self> {
        let device = CuDevice::get(ordinal)?;
        let advice = "The GPU may be taken or full. Under MPS, a lower CUDA_DEVICE_MAX_CONNECTIONS lets more processes in";
        // SAFETY: the device is valid, and the other argument is an out-pointer.
        let context = query(|out| unsafe { driver!(cuDevicePrimaryCtxRetain(out, device.0)) })
            .map_err(|cause| Error::Failed(format!("{cause}. {advice}")))?;
        Ok(Self {
            ordinal,
            name: device.name()?,
            architecture: device.architecture()?,
            multiprocessors: device.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: device
                .attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            cores: Host { root: "/".into(), ..Host::default() }.cores_near(&device.bus_id()?),
            device,
            context: Raw(context),
            pool: Mutex::default(),
            kernels: Mutex::default(),
            support: OnceLock::new(),
            own_copy_stream: OnceLock::new(),
            clock: Mutex::default(),
            comparing_clocks: Mutex::default(),
        })
    }

    /// Makes this the calling thread's GPU.
    fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained for ever.
        unsafe { driver!(cuCtxSetCurrent(self.context.0)) }
    }

    /// Lets this GPU's kernels address `peer`'s memory, if the hardware allows it.
    pub(crate) fn reach(&self, peer: &Self) -> Result<PeerAccess> {
        self.bind()?;
        // SAFETY: both devices and contexts are valid, and the other arguments are out-pointers and flags.
        unsafe {
            if query(|out| driver!(cuDeviceCanAccessPeer(out, self.device.0, peer.device.0)))? == 0 {
                return Ok(PeerAccess::None);
            }
            match sys::cuCtxEnablePeerAccess(peer.context.0, 0) {
                sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => {}
                sys::CUresult::CUDA_ERROR_TOO_MANY_PEERS => return Ok(PeerAccess::TooManyPeers),
                code => check("cuCtxEnablePeerAccess", code)?,
            }
        }
        self.device.link_to(peer.device)
    }

    /// Compiles and loads a kernel, once. Loading may wait for running kernels.
    pub(crate) fn kernel(&self, variant: &KernelVariant, name: &'static str) -> Result<Kernel> {
        let slot = lock(&self.kernels).entry((variant.clone(), name)).or_default().clone();
        slot.get_or_init(|| self.load(&variant.compile(self.architecture)?, name)).clone()
    }

    fn load(&self, cubin: &[u8], name: &str) -> Result<Kernel> {
        use sys::CUfunction_attribute as Function;
        self.bind()?;
        let name = CString::new(name).map_err(|cause| Error::failed("a kernel's name", cause))?;
        // SAFETY: the image is a whole cubin, the name ends in a zero, and the rest are out-pointers and numbers.
        unsafe {
            let module = query(|out| driver!(cuModuleLoadData(out, cubin.as_ptr().cast())))?;
            let function = query(|out| driver!(cuModuleGetFunction(out, module, name.as_ptr())))?;
            let fixed = query(|out| {
                driver!(cuFuncGetAttribute(out, Function::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
            })?;
            let dynamic = Function::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            driver!(cuFuncSetAttribute(function, dynamic, self.shared_bytes as i32 - fixed))?;
            Ok(Kernel { function: Raw(function), overlap: KernelOverlap::None })
        }
    }

    /// The kernel, launched with this overlap if the GPU and its driver can do that.
    pub(crate) fn overlapping(&self, kernel: Kernel, overlap: KernelOverlap) -> Result<Kernel> {
        /// The first version whose graphs can hold such a launch.
        const LEAST_DRIVER: i32 = 12_030;
        let is_possible = driver_version()? >= LEAST_DRIVER && self.architecture >= 90;
        Ok(if is_possible { Kernel { overlap, ..kernel } } else { kernel })
    }

    pub(crate) fn support(&self) -> Result<Support> {
        let load = || {
            let kernel = |name| self.kernel(&KernelVariant::support(), name);
            Ok(Support {
                fill: kernel("fill")?,
                compare: kernel("compare")?,
                mark: self.overlapping(kernel("mark")?, KernelOverlap::Starts)?,
                post: kernel("post")?,
                hold: kernel("hold")?,
                tell_time: kernel("tell_time")?,
            })
        };
        self.support.get_or_init(load).clone()
    }

    /// Whether one block of this shape fits on a multiprocessor.
    pub(crate) fn fits(&self, kernel: Kernel, threads: u32, shared_bytes: u64) -> Result<bool> {
        self.bind()?;
        let (threads, bytes) = (threads as i32, shared_bytes as usize);
        if shared_bytes >= u64::from(self.shared_bytes) {
            return Ok(false);
        }
        // SAFETY: the kernel is loaded, and the other arguments are an out-pointer and numbers.
        let blocks = query(|out| unsafe {
            driver!(cuOccupancyMaxActiveBlocksPerMultiprocessor(out, kernel.function.0, threads, bytes))
        });
        Ok(blocks? > 0)
    }

    pub(super) fn check_owns(&self, address: u64) -> Result<()> {
        self.bind()?;
        let which = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
        // SAFETY: this attribute is an int, and the driver only looks the address up.
        match query(|out: *mut i32| unsafe { driver!(cuPointerGetAttribute(out.cast(), which, address)) }) {
            Ok(ordinal) if ordinal == self.ordinal as i32 => Ok(()),
            _ => {
                Err(Error::Invalid(format!("the address {address:#x} is not memory of GPU {}", self.ordinal)))
            }
        }
    }

    /// Copies in either direction, and returns when it is done. Our own streams do not wait for this one.
    ///
    /// # Safety
    /// Both ranges must be valid.
    pub(super) unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for the ranges, and they outlive the wait.
        unsafe {
            driver!(cuMemcpyAsync(to, from, bytes, self.copy_stream()))?;
            driver!(cuStreamSynchronize(self.copy_stream()))
        }
    }
}
