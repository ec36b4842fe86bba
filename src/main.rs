//! The `collbench` command.

use std::ffi::c_char;

fn main() -> std::process::ExitCode {
    // Past `ulimit -f`, a write then fails as on a full disk. The signal would end the process without a word.
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    collbench::main()
}

/// Stands in for the C library's. It is defined here so that other programs that use the crate keep theirs.
///
/// # Safety
/// As for the C library's.
#[unsafe(no_mangle)]
unsafe extern "C" fn getenv(name: *const c_char) -> *mut c_char {
    // SAFETY: the two functions have the same contract.
    unsafe { collbench::watched_getenv(name) }
}
