//! What shells, loaders and launchers say of a test that could not start, or that died without a word of its own.

/// These are never said of a job that is well.
const FATAL: [&str; 23] = [
    "Segmentation fault",
    "(core dumped)",
    "error while loading shared libraries",
    "symbol lookup error",
    "ssh: connect to host",
    "ssh: Could not resolve hostname",
    "Permission denied (publickey",
    "Host key verification failed",
    "RTE was unable to",
    "RTE has lost communication",
    "RTE daemon has unexpectedly failed",
    "mpirun was unable to",
    "detected that one or more processes exited",
    "There are not enough slots available",
    "MPI_ABORT was invoked",
    "An error occurred in MPI_",
    "BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES",
    "srun: error: Unable to create step",
    "srun: error: Unable to allocate resources",
    "srun: error: Unable to confirm allocation",
    "launch failed",
    "Job step aborted",
    "error: execve():",
];
/// A job script's other commands may cause these, so they count only alone on a line, or beside one of `PROGRAMS`.
const FATAL_TO_A_PROGRAM: [&str; 10] = [
    "Killed",
    "Aborted",
    "Terminated",
    "Bus error",
    "Illegal instruction",
    "Floating point exception",
    "not found",
    "No such file or directory",
    "Permission denied",
    "cannot execute",
];
const PROGRAMS: [&str; 4] = ["_perf", "mpirun", "mpiexec", "srun "];

/// The host, which is empty if the line names none, and the message.
pub fn parse(text: &str) -> Option<(&str, &str)> {
    on_host(text).or_else(|| is_fatal(text.trim()).then(|| ("", text.trim())))
}

/// `srun: error: HOST: task 1: Killed`, `*** STEP 7.0 ON HOST CANCELLED AT …` or
/// `mpirun noticed that process rank 1 with PID 0 on node HOST exited …`.
fn on_host(text: &str) -> Option<(&str, &str)> {
    let between = |before: &str, after: &str| {
        let (host, _) =
            Some(text).filter(|text| text.contains(before))?.split_once(before)?.1.split_once(after)?;
        (!host.contains(' ')).then_some(host)
    };
    let host = between("srun: error: ", ": task")
        .or_else(|| between(" ON ", " CANCELLED AT "))
        .or_else(|| between(" on node ", " exited on signal "))?;
    let start = ["srun: ", "*** ", "mpirun "].iter().find_map(|marker| text.find(marker)).unwrap_or(0);
    Some((host, text[start..].trim()))
}

fn is_fatal(text: &str) -> bool {
    // NCCL and nccl-tests quote such words in lines of their own.
    if text.starts_with('#')
        || ["NCCL INFO", "NCCL WARN", ": Test "].iter().any(|marker| text.contains(marker))
    {
        return false;
    }
    let has_any = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
    has_any(&FATAL)
        || FATAL_TO_A_PROGRAM.contains(&text)
        || has_any(&PROGRAMS) && has_any(&FATAL_TO_A_PROGRAM)
}
