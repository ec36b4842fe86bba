//! Finds NVIDIA's run-time compiler and calls it. cudarc's binding can load it only by a few fixed names.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::sync::OnceLock;

use collbench_core::{Error, Result};
use libloading::Library;

use super::{LEAST_ARCHITECTURE, driver_version, identities};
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
    fn nvrtcGetNumSupportedArchs(count: *mut c_int) -> c_int;
    fn nvrtcGetSupportedArchs(architectures: *mut u32) -> c_int;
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

/// What a compiler must suit. Without a driver, any will do.
struct Target {
    /// As 1000 × major + 10 × minor.
    driver: Option<i32>,
    architectures: Vec<u32>,
}

impl Nvrtc {
    /// The library that `COLLBENCH_NVRTC` names, or else the first that suits the driver and the GPUs, of those found by
    /// the loader, in a CUDA toolkit or among Python's packages.
    pub fn get() -> Result<&'static Self> {
        static FOUND: OnceLock<Result<Nvrtc>> = OnceLock::new();
        let find = || {
            let all = identities().into_iter().flatten().map(|gpu| gpu.architecture);
            let architectures = all.filter(|&architecture| architecture >= LEAST_ARCHITECTURE).collect();
            let target = Target { driver: driver_version().ok(), architectures };
            NVRTC.find(|path| Self::open(path, &target))
        };
        FOUND.get_or_init(find).as_ref().map_err(Error::clone)
    }

    fn open(path: &Path, target: &Target) -> Result<Self> {
        // SAFETY: loading NVRTC runs only its own initialisers, and the declarations are those of nvrtc.h.
        let api = unsafe { Api::new(libraries::load(path)?)? };
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: the arguments are out-pointers, and the list has the length that NVRTC asked for.
        let known = unsafe {
            (api.nvrtcVersion)(&mut major, &mut minor);
            (api.nvrtcGetNumSupportedArchs)(&mut count);
            let mut known = vec![0; count as usize];
            (api.nvrtcGetSupportedArchs)(known.as_mut_ptr());
            known
        };
        let version = format!("{major}.{minor}");
        if let Some(unknown) = target.architectures.iter().find(|architecture| !known.contains(architecture))
        {
            return Err(Error::Unsupported(format!("NVRTC {version} cannot compile for sm_{unknown}")));
        }
        // A driver runs what the compilers of its own major release or an earlier one have made.
        if let Some(driver) = target.driver.map(|driver| driver / 1000).filter(|&driver| driver < major) {
            return Err(Error::Unsupported(format!(
                "NVRTC {version} is too new for a driver of CUDA {driver}, which takes nvidia-cuda-nvrtc-cu{driver}"
            )));
        }
        // SAFETY: it is a part of NVRTC.
        let builtins =
            unsafe { libraries::load(&path.with_file_name(format!("libnvrtc-builtins.so.{version}"))) };
        Ok(Self { api, _builtins: builtins.ok(), version })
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

#[cfg(test)]
mod tests {
    use std::path::PathBuf;
    use std::process::Command;

    use super::*;

    /// A library that tells its release and its two architectures, and does nothing else.
    fn stand_in(folder: &Path, (major, minor, latest): (u32, u32, u32)) -> PathBuf {
        let mut source = format!(
            "int nvrtcVersion(int *major, int *minor) {{ *major = {major}; *minor = {minor}; return 0; }}
             int nvrtcGetNumSupportedArchs(int *count) {{ *count = 2; return 0; }}
             int nvrtcGetSupportedArchs(int *all) {{ all[0] = 90; all[1] = {latest}; return 0; }}"
        );
        let others = "CreateProgram CompileProgram GetCUBINSize GetCUBIN GetProgramLogSize GetProgramLog DestroyProgram";
        source.extend(others.split(' ').map(|name| format!("void nvrtc{name}(void) {{}}")));
        let (file, library) = (folder.join("stand_in.c"), folder.join(format!("{major}.{minor}.so")));
        std::fs::write(&file, source).unwrap();
        assert!(
            Command::new("cc").arg("-shared").arg(file).arg("-o").arg(&library).status().unwrap().success()
        );
        library
    }

    #[test]
    fn the_first_compiler_that_suits_the_gpus_and_the_driver_is_taken() {
        let folder = tempfile::tempdir().unwrap();
        let paths = [(12, 4, 89), (13, 0, 100), (12, 8, 100)].map(|release| stand_in(folder.path(), release));
        let choice = |driver, architectures: &[u32]| {
            let target = Target { driver, architectures: architectures.into() };
            let paths = [folder.path().join("absent.so")].into_iter().chain(paths.clone());
            let found = NVRTC.first_of(paths, |path| Nvrtc::open(path, &target));
            found.map_or_else(|error| error.to_string(), |nvrtc| nvrtc.version)
        };
        assert_eq!([choice(None, &[]), choice(Some(13_000), &[90])], ["12.4"; 2]);
        assert_eq!([choice(Some(13_000), &[90, 100]), choice(Some(12_020), &[100])], ["13.0", "12.8"]);
        let refusal = choice(Some(11_080), &[100]).replace(folder.path().to_str().unwrap(), "");
        let tried = "no libnvrtc.so suits (/12.4.so: NVRTC 12.4 cannot compile for sm_100; \
                     /13.0.so: NVRTC 13.0 is too new for a driver of CUDA 11,";
        assert!(refusal.starts_with(tried) && refusal.contains("/12.8.so: "), "{refusal}");
    }
}
