//! Notes which swept variables a worker reads. A misspelt name would otherwise look like one that does nothing.
//!
//! `main.rs` makes [`watched_getenv`] the binary's `getenv`, so NCCL, its plugins and their libraries all call it.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

/// Tells a worker the names to watch, set apart by spaces.
pub const WATCHED_VARIABLES: &str = "COLLBENCH_SWEPT_VARIABLES";

/// Each name, and whether it has been read.
static WATCHED: OnceLock<Vec<(String, AtomicBool)>> = OnceLock::new();

unsafe extern "C" {
    static environ: *const *mut c_char;
}

/// A worker calls this before it loads NCCL.
pub fn watch_variables() {
    let names = std::env::var(WATCHED_VARIABLES).unwrap_or_default();
    WATCHED
        .get_or_init(|| names.split_whitespace().map(|name| (name.into(), AtomicBool::new(false))).collect());
}

/// The watched variables that nothing in this process has asked for so far.
pub fn unread_variables() -> Vec<String> {
    let unread = WATCHED.get().into_iter().flatten().filter(|(_, is_read)| !is_read.load(Ordering::Relaxed));
    unread.map(|(name, _)| name.clone()).collect()
}

/// It neither allocates nor locks, since allocators and signal handlers call it too.
///
/// # Safety
/// As for `getenv`: `name` ends in a zero, and no thread changes the environment meanwhile.
pub unsafe fn watched_getenv(name: *const c_char) -> *mut c_char {
    // SAFETY: the caller vouches for the name.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    if let Some((_, is_read)) = WATCHED.get().into_iter().flatten().find(|(own, _)| own.as_bytes() == name) {
        is_read.store(true, Ordering::Relaxed);
    }
    // SAFETY: the environment is null, or a list of strings that ends in a null pointer. A value lies inside its string.
    unsafe {
        let mut entry = environ;
        while !entry.is_null() && !(*entry).is_null() {
            if let Some([b'=', ..]) = CStr::from_ptr(*entry).to_bytes().strip_prefix(name) {
                return (*entry).add(name.len() + 1);
            }
            entry = entry.add(1);
        }
    }
    std::ptr::null_mut()
}
