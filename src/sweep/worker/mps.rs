//! Whether processes that share a GPU run at the same time, under NVIDIA's Multi-Process Service.

use std::ffi::c_int;

use collbench_comm::device::libraries;

/// MPS has 96 hardware queues on a GPU, of which the sweep's own process and other programs need some.
const QUEUES: usize = 80;
/// What a process takes of them, unless it is told otherwise.
const USUAL_QUEUES: usize = 2;
/// `CU_DEVICE_ATTRIBUTE_MPS_ENABLED`, which is later than the driver's bindings.
const MPS_ENABLED: c_int = 133;

/// How many workers' processes fit on a GPU, if the user gives each so many `queues`.
pub fn max_processes(queues: Option<usize>) -> usize {
    QUEUES / queues.unwrap_or(USUAL_QUEUES).max(USUAL_QUEUES)
}

/// The GPU must have been opened. A driver before CUDA 12.3 cannot tell, which counts as no.
pub fn is_running(ordinal: u32) -> bool {
    // SAFETY: the driver is loaded already, the signatures are those of cuda.h, and the pointers are to locals.
    let ask = || unsafe {
        let driver = libloading::Library::new("libcuda.so.1").ok()?;
        let find: unsafe extern "C" fn(*mut c_int, c_int) -> c_int =
            libraries::function(&driver, "cuDeviceGet").ok()?;
        let read: unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int =
            libraries::function(&driver, "cuDeviceGetAttribute").ok()?;
        let (mut device, mut value) = (0, 0);
        (find(&mut device, ordinal as c_int) == 0 && read(&mut value, MPS_ENABLED, device) == 0)
            .then_some(value)
    };
    ask() == Some(1)
}
