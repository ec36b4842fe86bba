//! Runs fuzz targets, which are the tests with `fuzz_` in their names. Bad input may be refused, but must not panic.
//!
//! `cargo test` gives a target its seeds and a few fixed mutants of them. `scripts/fuzz` builds the same tests with
//! `--cfg fuzzing`, and libFuzzer then chooses the inputs.

#[cfg(fuzzing)]
mod guided;

use std::io::Write;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

#[cfg(fuzzing)]
pub use guided::run;

#[cfg(not(fuzzing))]
pub fn run(seeds: &[&[u8]], mut target: impl FnMut(&[u8])) {
    const MUTANTS_PER_SEED: usize = 20;
    let mut random = fastrand::Rng::with_seed(1);
    for seed in seeds {
        target(seed);
        for _ in 0..MUTANTS_PER_SEED {
            let mut mutant = seed.to_vec();
            let start = random.usize(..seed.len());
            let end = seed.len().min(start + random.usize(..8));
            let other = seed[random.usize(..seed.len())..].iter().take(random.usize(..8));
            mutant.splice(start..end, other.copied());
            target(&mutant);
        }
    }
}

/// For a target that reads a file.
pub fn run_on_file(seeds: &[&[u8]], mut target: impl FnMut(&std::path::Path)) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("input");
    run(seeds, |bytes| {
        std::fs::write(&path, bytes).unwrap();
        target(&path);
    });
}

/// Answers the next caller with `bytes` and no more.
pub fn say(listener: &TcpListener, bytes: &[u8]) -> TcpStream {
    let mut socket = listener.accept().unwrap().0;
    // Otherwise a fuzzer's sockets would soon hold every port.
    socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO)).unwrap();
    _ = socket.write_all(bytes).and_then(|()| socket.shutdown(Shutdown::Write));
    socket
}
