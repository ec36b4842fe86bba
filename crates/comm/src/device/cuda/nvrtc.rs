//! Finds NVIDIA's run-time compiler and calls it. cudarc's binding can load it only by a few fixed names.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::sync::OnceLock;

use collbench_core::{Error, Result};
use libloading::Library;

use crate::device::libraries::{self, CudaLibrary, functions};

const NVRTC: CudaLibrary = CudaLibrary {
    file: "libnvrtc.so",
    variable: "COLLBENCH_NVRTC",
    wheel: "nvidia-cuda-nvrtc",
    wheel_folder: "cuda_nvrtc/lib",
    missing: "NVRTC (libnvrtc.so) was not found",
};

type RawProgram = *mut c_void;
type Texts = *const *const c_char;

functions!(Api {
    fn nvrtcVersion(major: *mut c_int, minor: *mut c_int) -> c_int;
    fn nvrtcCreateProgram(
        program: *mut RawProgram, source: *const c_char, name: *const c_char,
        headers: c_int, contents: Texts, names: Texts
    ) -> c_int;
    fn nvrtcCompileProgram(program: RawProgram, count: c_int, options: Texts) -> c_int;
    fn nvrtcGetCUBINSize(program: RawProgram, bytes: *mut usize) -> c_int;
    fn nvrtcGetCUBIN(program: RawProgram, cubin: *mut u8) -> c_int;
    fn nvrtcGetProgramLogSize(program: RawProgram, bytes: *mut usize) -> c_int;
    fn nvrtcGetProgramLog(program: RawProgram, log: *mut u8) -> c_int;
    fn nvrtcDestroyProgram(program: *mut RawProgram) -> c_int;
});

/// NVIDIA's run-time compiler.
pub struct Nvrtc {
    api: Api,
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
        FOUND.get_or_init(|| NVRTC.find(Self::open)).as_ref().map_err(Error::clone)
    }

    fn open(path: &Path) -> Result<Self> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: loading NVRTC runs only its own initialisers, and the declarations are those of nvrtc.h.
        unsafe {
            let api = Api::new(libraries::load(path)?)?;
            (api.nvrtcVersion)(&mut major, &mut minor);
            let version = format!("{major}.{minor}");
            let builtins = libraries::load(&path.with_file_name(format!("libnvrtc-builtins.so.{version}")));
            Ok(Self { api, _builtins: builtins.ok(), version })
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
        let (source, _owned) = texts(vec![source])?;
        let (names, _owned) = texts(headers.iter().map(|header| header.0).collect())?;
        let (contents, _owned) = texts(headers.iter().map(|header| header.1).collect())?;
        let (options, _owned) = texts(options.iter().map(String::as_str).collect())?;

        let (api, mut program, mut bytes) = (&self.api, std::ptr::null_mut(), 0);
        let (name, count) = (c"variant.cu".as_ptr(), headers.len() as c_int);
        // SAFETY: every string ends in a zero and outlives the calls, and the output has the size that NVRTC asked for.
        let (code, output) = unsafe {
            let mut code = (api.nvrtcCreateProgram)(
                &mut program,
                source[0],
                name,
                count,
                contents.as_ptr(),
                names.as_ptr(),
            );
            if code == 0 {
                code = (api.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr());
            }
            let (get_size, get_output) = match code {
                0 => (api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
                _ => (api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog),
            };
            get_size(program, &mut bytes);
            let mut output = vec![0; bytes];
            get_output(program, output.as_mut_ptr());
            (api.nvrtcDestroyProgram)(&mut program);
            (code, output)
        };
        if code == 0 {
            return Ok(output);
        }
        let log = CStr::from_bytes_until_nul(&output).unwrap_or_default().to_string_lossy();
        Err(Error::Failed(format!("NVRTC {} failed with code {code}: {}", self.version, log.trim())))
    }
}
