//! Turns errors into NCCL's codes, and keeps the last one's message.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use collbench_core::nccl_abi::{INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, SUCCESS, SYSTEM_ERROR};
use collbench_core::threads::lock;
use collbench_core::{Error, Result};

/// As in NCCL, there is one for the process.
static LAST_ERROR: Mutex<String> = Mutex::new(String::new());

/// Runs the body of one of NCCL's functions.
pub fn answer(function: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => SUCCESS,
        Ok(Err(error)) => report(function, &error),
        Err(_) => {
            remember(format!("{function}: collbench's libnccl has a bug, and has printed where"));
            INTERNAL_ERROR
        }
    }
}

/// Keeps the message, and returns the code.
pub fn report(function: &str, error: &Error) -> c_int {
    remember(format!("{function}: {error}"));
    match error {
        Error::Invalid(_) => INVALID_ARGUMENT,
        Error::Unsupported(_) => INVALID_USAGE,
        Error::Timeout(_) | Error::Failed(_) => SYSTEM_ERROR,
    }
}

fn remember(message: String) {
    let mut last = lock(&LAST_ERROR);
    // Programs poll for errors.
    if *last != message {
        debug(&message);
        *last = message;
    }
}

/// Prints a line if `NCCL_DEBUG` is set.
pub fn debug(message: &str) {
    if std::env::var_os("NCCL_DEBUG").is_some_and(|level| !level.is_empty()) {
        let _ = std::io::stderr().write_all(format!("collbench libnccl: {message}\n").as_bytes());
    }
}

pub fn lacks(what: &str) -> Error {
    Error::Unsupported(format!(
        "collbench's libnccl does not have {what}. Run on NVIDIA's library to use that"
    ))
}

/// Writes a result where the caller wants it.
///
/// # Safety
/// `out` must be null or writable.
pub unsafe fn give<T>(out: *mut T, value: T) -> Result<()> {
    if out.is_null() {
        return Err(Error::Invalid("the pointer for its result is null".into()));
    }
    // SAFETY: the caller vouches for the pointer.
    unsafe { out.write(value) };
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(code: c_int) -> *const c_char {
    let text: &CStr = match code {
        SUCCESS => c"no error",
        SYSTEM_ERROR => c"the system, the driver or another rank failed (ncclGetLastError has the cause)",
        INTERNAL_ERROR => c"internal error",
        INVALID_ARGUMENT => c"invalid argument (ncclGetLastError has the cause)",
        INVALID_USAGE => c"invalid usage (ncclGetLastError has the cause)",
        _ => c"a result that collbench's libnccl never gives",
    };
    text.as_ptr()
}

/// The text lasts until the thread asks again.
#[unsafe(no_mangle)]
pub extern "C" fn ncclGetLastError(_communicator: *mut c_void) -> *const c_char {
    thread_local!(static GIVEN: RefCell<CString> = RefCell::default());
    let text = CString::new(lock(&LAST_ERROR).replace('\0', " ")).unwrap_or_default();
    GIVEN.with_borrow_mut(|given| {
        *given = text;
        given.as_ptr()
    })
}
