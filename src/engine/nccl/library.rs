//! Finds libnccl, loads it and names its functions.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use collbench_comm::device::libraries;
use collbench_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::Version;
use super::abi::{self, CallConfig, Config, UniqueId};

/// A library that exports this takes host memory, and has finished when a call returns. The tests' does.
const HOST_MARKER: &[u8] = b"collbenchRunsOnHost";
/// Our own libnccl exports this. Taken for NCCL, it would give NCCL advice from the native engine's times.
const OWN_MARKER: &[u8] = b"collbenchLibnccl";

/// An installed libnccl.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Library {
    pub path: PathBuf,
    pub version: Version,
    pub runs_on_host: bool,
}

/// A communicator, a stream or a buffer.
pub type Raw = *mut c_void;

/// Declares the functions with their C names. All return an `ncclResult_t`.
macro_rules! functions {
    (
        always { $($name:ident = $symbol:literal ($($argument:ty),*);)+ }
        since_later_releases { $($late_name:ident = $late_symbol:literal ($($late_argument:ty),*);)+ }
    ) => {
        /// A loaded libnccl. It is never unloaded, since its threads outlive its communicators.
        pub struct Api {
            pub library: Library,
            error_string: unsafe extern "C" fn(c_int) -> *const c_char,
            last_error: unsafe extern "C" fn(Raw) -> *const c_char,
            $(pub $name: unsafe extern "C" fn($($argument),*) -> c_int,)+
            $(pub $late_name: Option<unsafe extern "C" fn($($late_argument),*) -> c_int>,)+
        }

        impl Api {
            /// # Safety
            /// `loaded` must be a libnccl, and stay loaded.
            unsafe fn bind(loaded: &libloading::Library, library: Library) -> Result<Self> {
                // SAFETY: the signatures are those of nccl.h, against which a test compares them.
                unsafe {
                    Ok(Self {
                        library,
                        error_string: libraries::function(loaded, "ncclGetErrorString")?,
                        last_error: libraries::function(loaded, "ncclGetLastError")?,
                        $($name: libraries::function(loaded, $symbol)?,)+
                        $($late_name: libraries::function(loaded, $late_symbol).ok(),)+
                    })
                }
            }

            /// Each function's C name and argument types.
            #[cfg(test)]
            pub const SIGNATURES: &[(&str, &[&str])] = &[
                $(($symbol, &[$(stringify!($argument)),*]),)+
                $(($late_symbol, &[$(stringify!($late_argument)),*]),)+
            ];

        }
    };
}

functions! {
    always {
        unique_id = "ncclGetUniqueId"(*mut UniqueId);
        init_rank = "ncclCommInitRankConfig"(*mut Raw, c_int, UniqueId, c_int, *mut Config);
        async_error = "ncclCommGetAsyncError"(Raw, *mut c_int);
        allocate = "ncclMemAlloc"(*mut Raw, usize);
        register = "ncclCommRegister"(Raw, Raw, usize, *mut Raw);
        make_scaled_sum = "ncclRedOpCreatePreMulSum"(*mut c_int, Raw, c_int, c_int, Raw);
        destroy_op = "ncclRedOpDestroy"(c_int, Raw);
        group_start = "ncclGroupStart"();
        group_end = "ncclGroupEnd"();
        all_reduce = "ncclAllReduce"(Raw, Raw, usize, c_int, c_int, Raw, Raw);
        all_gather = "ncclAllGather"(Raw, Raw, usize, c_int, Raw, Raw);
        reduce_scatter = "ncclReduceScatter"(Raw, Raw, usize, c_int, c_int, Raw, Raw);
        broadcast = "ncclBroadcast"(Raw, Raw, usize, c_int, c_int, Raw, Raw);
        reduce = "ncclReduce"(Raw, Raw, usize, c_int, c_int, c_int, Raw, Raw);
        send = "ncclSend"(Raw, usize, c_int, c_int, Raw, Raw);
        receive = "ncclRecv"(Raw, usize, c_int, c_int, Raw, Raw);
    }
    since_later_releases {
        register_window = "ncclCommWindowRegister"(Raw, Raw, usize, *mut Raw, c_int);
        all_to_all = "ncclAlltoAll"(Raw, Raw, usize, c_int, Raw, Raw);
        gather = "ncclGather"(Raw, Raw, usize, c_int, c_int, Raw, Raw);
        scatter = "ncclScatter"(Raw, Raw, usize, c_int, c_int, Raw, Raw);
        all_reduce_with = "ncclAllReduceConfig"(Raw, Raw, usize, c_int, c_int, Raw, Raw, *const CallConfig);
        all_gather_with = "ncclAllGatherConfig"(Raw, Raw, usize, c_int, Raw, Raw, *const CallConfig);
        reduce_scatter_with = "ncclReduceScatterConfig"(Raw, Raw, usize, c_int, c_int, Raw, Raw, *const CallConfig);
        broadcast_with = "ncclBroadcastConfig"(Raw, Raw, usize, c_int, c_int, Raw, Raw, *const CallConfig);
        reduce_with = "ncclReduceConfig"(Raw, Raw, usize, c_int, c_int, c_int, Raw, Raw, *const CallConfig);
    }
}

impl Library {
    /// What a dry run plans for where none is installed. It has every feature, and cannot be loaded.
    pub fn assumed() -> Self {
        Self { path: PathBuf::new(), version: Version::new(2, 32, 0), runs_on_host: false }
    }

    /// The first that the loader, a CUDA toolkit or Python's packages have.
    pub fn find() -> Result<Self> {
        let loaded =
            libraries::candidates(&["libnccl.so.2"], &["nccl/lib"]).find_map(|path| load(&path).ok());
        let advice = "`pip install nvidia-nccl-cu13` (or -cu12), install NVIDIA's libnccl2 package, or give --nccl-lib PATH";
        let missing = || Error::Unsupported(format!("NCCL (libnccl.so.2) was not found: {advice}"));
        Ok(Api::new(loaded.ok_or_else(missing)?)?.library)
    }

    /// The library at `path`, or in that folder.
    pub fn at(path: &Path) -> Result<Self> {
        let inside = ["libnccl.so.2", "lib/libnccl.so.2"].map(|name| path.join(name));
        let file = inside.iter().find(|file| file.is_file()).map_or(path, PathBuf::as_path);
        // The loader would search for a bare name, and might find another library than the one meant.
        let file = file.canonicalize().map_err(|cause| Error::invalid(path.display(), cause))?;
        Ok(Api::open(&file)?.library)
    }
}

impl Api {
    pub fn open(path: &Path) -> Result<Self> {
        load(path).and_then(Self::new).map_err(|cause| Error::invalid(path.display(), cause))
    }

    fn new(loaded: &'static libloading::Library) -> Result<Self> {
        let mut code = 0;
        // SAFETY: the signature is that of nccl.h, and the markers are only looked up.
        unsafe {
            let get_version: unsafe extern "C" fn(*mut c_int) -> c_int =
                libraries::function(loaded, "ncclGetVersion")
                    .map_err(|_| Error::Invalid("it is not NCCL: it has no ncclGetVersion".into()))?;
            get_version(&mut code);
            let (path, version) = (file_of(get_version as Raw), Version::from_code(code as u32));
            if loaded.get::<Raw>(OWN_MARKER).is_ok() {
                return Err(Error::Unsupported(format!(
                    "{} is collbench's own libnccl, and not NCCL. Take it out of LD_PRELOAD, or give --engine native",
                    path.display()
                )));
            }
            if version < Version::OLDEST {
                let (place, oldest) = (path.display(), Version::OLDEST);
                return Err(Error::Unsupported(format!(
                    "{place} is NCCL {version}; {oldest} or later is needed"
                )));
            }
            Self::bind(
                loaded,
                Library { path, version, runs_on_host: loaded.get::<Raw>(HOST_MARKER).is_ok() },
            )
        }
    }

    /// Turns a result code into an error that carries NCCL's last message.
    pub fn check(&self, doing: &str, code: c_int) -> Result<()> {
        if code == abi::SUCCESS {
            return Ok(());
        }
        // SAFETY: both functions take any code and no communicator, and return static strings.
        let [name, message] = unsafe {
            [(self.error_string)(code), (self.last_error)(std::ptr::null_mut())].map(|text| self::text(text))
        };
        Err(Error::Failed(format!("NCCL failed to {doing}: {name}{}", detail(message.trim()))))
    }
}

/// What follows the name of an error whose last message this is.
fn detail(message: &str) -> String {
    const ADVICE: &str =
        "Each channel count's communicators keep their GPU memory, so try fewer counts or smaller sizes";
    match message {
        "" => String::new(),
        _ if message.contains("out of memory") => format!(": {message}. {ADVICE}"),
        _ => format!(": {message}"),
    }
}

fn load(path: &Path) -> Result<&'static libloading::Library> {
    // SAFETY: the user has installed or named the library.
    Ok(Box::leak(Box::new(unsafe { libraries::load(path)? })))
}

/// The file that the loader took a function from.
fn file_of(function: Raw) -> PathBuf {
    // SAFETY: the record is plain data that `dladdr` fills, and its name is null or the loader's own string.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(function, &mut found) == 0 || found.dli_fname.is_null() {
            return "libnccl.so.2".into();
        }
        OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into()
    }
}

/// # Safety
/// `pointer` must be null or a string that ends in a zero.
pub unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lack_of_memory_gets_advice() {
        assert_eq!([detail(""), detail("no route")], ["", ": no route"]);
        assert!(detail("Cuda failure 2 'out of memory'").ends_with("fewer counts or smaller sizes"));
    }
}
