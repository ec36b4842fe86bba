//! Finds NVIDIA's run-time compiler and calls it. cudarc's binding can load it only by a few fixed names.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::sync::OnceLock;

use collbench_core::{Error, Result};
use libloading::Library;

use crate::device::libraries::{self, function};

const WHEEL_FOLDERS: [&str; 2] = ["cu13/lib", "cuda_nvrtc/lib"];
const NAMES: [&str; 3] = ["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"];

type RawProgram = *mut c_void;
type Texts = *const *const c_char;

/// NVIDIA's run-time compiler.
pub struct Nvrtc {
    library: Library,
    /// NVRTC opens this by name, which finds it only if it is loaded already or on the loader's path.
    _builtins: Option<Library>,
    /// Such as `13.0`.
    pub version: String,
}

impl Nvrtc {
    /// The library that `COLLBENCH_NVRTC` names, or else the first found by the loader, in a CUDA toolkit or
    /// among Python's packages.
    pub fn get() -> Result<&'static Self> {
        static FOUND: OnceLock<Result<Nvrtc>> = OnceLock::new();
        let missing = || {
            let advice = "install the CUDA toolkit or `pip install nvidia-cuda-nvrtc`, or set COLLBENCH_NVRTC to its path";
            Error::Unsupported(format!("NVRTC (libnvrtc.so) was not found: {advice}"))
        };
        let find = || {
            let found =
                libraries::find("COLLBENCH_NVRTC", libraries::candidates(&NAMES, &WHEEL_FOLDERS), Self::open);
            found.ok_or_else(missing)?
        };
        FOUND.get_or_init(find).as_ref().map_err(Error::clone)
    }

    fn open(path: &Path) -> Result<Self> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: loading NVRTC runs only its own initialisers, and the signature is that of nvrtc.h.
        unsafe {
            let library = libraries::load(path)?;
            function::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>(&library, "nvrtcVersion")?(
                &mut major, &mut minor,
            );
            let builtins =
                libraries::load(&path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"))).ok();
            Ok(Self { library, _builtins: builtins, version: format!("{major}.{minor}") })
        }
    }

    /// Compiles `source` to a cubin. `headers` are names and contents.
    pub(crate) fn compile(
        &self,
        source: &str,
        headers: &[(&str, &str)],
        options: &[String],
    ) -> Result<Vec<u8>> {
        let texts = |texts: Vec<&str>| -> Result<(Vec<*const c_char>, Vec<CString>)> {
            let owned: Result<Vec<_>, _> = texts.into_iter().map(CString::new).collect();
            let owned = owned.map_err(|cause| Error::failed("a kernel's source", cause))?;
            Ok((owned.iter().map(|text| text.as_ptr()).collect(), owned))
        };
        let source = texts(vec![source])?;
        let names = texts(headers.iter().map(|header| header.0).collect())?;
        let contents = texts(headers.iter().map(|header| header.1).collect())?;
        let options = texts(options.iter().map(String::as_str).collect())?;

        type Create =
            unsafe extern "C" fn(*mut RawProgram, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
        let library = &self.library;
        let mut program = std::ptr::null_mut();
        // SAFETY: the signatures are those of nvrtc.h, every string ends in a zero and outlives the calls, and
        // each output buffer has the size that NVRTC asked for.
        unsafe {
            let create: Create = function(library, "nvrtcCreateProgram")?;
            let compile: unsafe extern "C" fn(RawProgram, c_int, Texts) -> c_int =
                function(library, "nvrtcCompileProgram")?;
            let destroy: unsafe extern "C" fn(*mut RawProgram) -> c_int =
                function(library, "nvrtcDestroyProgram")?;
            let count = headers.len() as c_int;
            let mut code = create(
                &mut program,
                source.0[0],
                c"variant.cu".as_ptr(),
                count,
                contents.0.as_ptr(),
                names.0.as_ptr(),
            );
            if code == 0 {
                code = compile(program, options.0.len() as c_int, options.0.as_ptr());
            }
            let fetch = |name: &str| -> Result<Vec<u8>> {
                let mut size = 0;
                function::<unsafe extern "C" fn(RawProgram, *mut usize) -> c_int>(
                    library,
                    &format!("{name}Size"),
                )?(program, &mut size);
                let mut bytes = vec![0; size];
                function::<unsafe extern "C" fn(RawProgram, *mut u8) -> c_int>(library, name)?(
                    program,
                    bytes.as_mut_ptr(),
                );
                Ok(bytes)
            };
            let output = fetch(if code == 0 { "nvrtcGetCUBIN" } else { "nvrtcGetProgramLog" });
            destroy(&mut program);
            if code == 0 {
                return output;
            }
            let log = CStr::from_bytes_until_nul(&output?)
                .map(|log| log.to_string_lossy().into_owned())
                .unwrap_or_default();
            Err(Error::Failed(format!("NVRTC {} failed with code {code}: {}", self.version, log.trim())))
        }
    }
}
