//! The `collbench` command.

fn main() -> std::process::ExitCode {
    // Past `ulimit -f`, a write then fails as on a full disk. The signal would end the process without a word.
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    collbench::main()
}
