//! cuBLAS, loaded at run time, for the one GEMM that runs beside a collective.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::sync::OnceLock;

use collbench_core::collective::GemmShape;
use collbench_core::{Error, Result};

use super::{CudaStream, Raw};
use crate::device::libraries::{self, CudaLibrary, functions};

const CUBLAS: CudaLibrary = CudaLibrary {
    file: "libcublas.so",
    variable: "COLLBENCH_CUBLAS",
    wheel: "nvidia-cublas",
    wheel_folder: "cublas/lib",
    missing: "--overlap needs cuBLAS (libcublas.so), which was not found",
};

// From cublas_api.h and library_types.h.
const AS_STORED: c_int = 0;
const TRANSPOSED: c_int = 1;
const REAL_BF16: c_int = 14;
const COMPUTE_F32: c_int = 68;
const DEFAULT_ALGORITHM: c_int = -1;
const NO_REDUCED_PRECISION_SUMS: c_int = 16;

type RawHandle = *mut c_void;

functions!(Api {
    fn cublasGetProperty(which: c_int, value: *mut c_int) -> c_int;
    fn cublasCreate_v2(handle: *mut RawHandle) -> c_int;
    fn cublasSetStream_v2(handle: RawHandle, stream: *mut c_void) -> c_int;
    fn cublasSetMathMode(handle: RawHandle, mode: c_int) -> c_int;
    fn cublasGemmEx(
        handle: RawHandle, a_form: c_int, b_form: c_int, m: c_int, n: c_int, k: c_int,
        alpha: *const f32, a: u64, a_type: c_int, a_stride: c_int, b: u64, b_type: c_int, b_stride: c_int,
        beta: *const f32, c: u64, c_type: c_int, c_stride: c_int, compute_type: c_int, algorithm: c_int
    ) -> c_int;
});

/// NVIDIA's library of matrix products.
pub struct Cublas {
    api: Api,
    /// Such as `13.1.0`.
    pub version: String,
}

/// cuBLAS's state for one stream. It is never destroyed, since that would wait for every rank's kernels.
pub struct CublasHandle {
    api: &'static Api,
    handle: Raw<RawHandle>,
}

impl Cublas {
    /// The library that `COLLBENCH_CUBLAS` names, or else the first found by the loader, in a CUDA toolkit or
    /// among Python's packages.
    pub fn get() -> Result<&'static Self> {
        static FOUND: OnceLock<Result<Cublas>> = OnceLock::new();
        FOUND.get_or_init(|| CUBLAS.find(Self::open)).as_ref().map_err(Error::clone)
    }

    fn open(path: &Path) -> Result<Self> {
        // SAFETY: the user has installed or named the library, and the declarations are those of cublas_api.h.
        let api = unsafe { Api::new(libraries::load(path)?)? };
        let mut parts = [0; 3];
        for (which, part) in (0..).zip(&mut parts) {
            // SAFETY: the arguments are a number and an out-pointer.
            check("cublasGetProperty", unsafe { (api.cublasGetProperty)(which, part) })?;
        }
        Ok(Self { api, version: parts.map(|part| part.to_string()).join(".") })
    }
}

impl CublasHandle {
    /// It may wait for running kernels.
    pub fn new(stream: &CudaStream) -> Result<Self> {
        let (api, mut handle) = (&Cublas::get()?.api, std::ptr::null_mut());
        stream.gpu().bind()?;
        // SAFETY: the first call takes an out-pointer, and the others its handle with a live stream or a flag.
        unsafe {
            check("cublasCreate", (api.cublasCreate_v2)(&mut handle))?;
            check("cublasSetStream", (api.cublasSetStream_v2)(handle, stream.handle()))?;
            // Otherwise partial sums may be rounded to bf16, and the result could not be checked exactly.
            check("cublasSetMathMode", (api.cublasSetMathMode)(handle, NO_REDUCED_PRECISION_SUMS))?;
        }
        Ok(Self { api, handle: Raw(handle) })
    }

    /// Queues a GEMM. Both inputs run along `k` in memory, and the result along `m`, as in a linear layer.
    ///
    /// # Safety
    /// `stream` must be the one that it was made for. The addresses must be those of the shape's three matrices,
    /// which must outlive the launch.
    pub unsafe fn queue(&self, stream: &CudaStream, shape: GemmShape, [a, b, c]: [u64; 3]) -> Result<()> {
        stream.begin_work()?;
        let [m, n, k] = [shape.m, shape.n, shape.k].map(|side| side as c_int);
        // SAFETY: the caller vouches for the matrices, and the two factors are read before the call returns.
        let status = unsafe {
            (self.api.cublasGemmEx)(
                self.handle.0,
                TRANSPOSED,
                AS_STORED,
                m,
                n,
                k,
                &1.0,
                a,
                REAL_BF16,
                k,
                b,
                REAL_BF16,
                k,
                &0.0,
                c,
                REAL_BF16,
                m,
                COMPUTE_F32,
                DEFAULT_ALGORITHM,
            )
        };
        check("cublasGemmEx", status)
    }
}

fn check(function: &str, status: c_int) -> Result<()> {
    let cause = match status {
        0 => return Ok(()),
        1 => "cuBLAS could not start, as when it is newer than the driver",
        3 => "out of memory",
        8 | 15 => "this cuBLAS does not support the GPU or the shape",
        _ => "it failed",
    };
    Err(Error::failed(function, format!("{cause} (status {status})")))
}
