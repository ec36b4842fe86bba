//! The `collbench` command.

fn main() -> std::process::ExitCode {
    // Ranks that share a GPU each need a hardware queue, and CUDA reads this once, when it starts.
    if std::env::var_os("CUDA_DEVICE_MAX_CONNECTIONS").is_none() {
        // SAFETY: no other thread exists yet.
        unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    }
    // Past `ulimit -f`, a write then fails as on a full disk. The signal would end the process without a word.
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    collbench::main()
}
