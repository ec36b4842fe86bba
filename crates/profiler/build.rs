//! Compiles this crate a second time, as the shared object that `collbench watch` gives to a job's NCCL.

use std::env::{var, var_os};
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(shared_object)");
    let mut rustc = Command::new(var_os("RUSTC").unwrap());
    rustc.args(["src/lib.rs", "--crate-name=collbench_profiler", "--crate-type=cdylib", "--edition=2024"]);
    rustc.args(["--cfg=shared_object", "-Copt-level=2", "-Clto", "-Cstrip=symbols"]);
    // NCCL closes a plugin with its last communicator, and ours has a thread.
    rustc.arg("-Clink-arg=-Wl,-z,nodelete");
    rustc.args(["--target", &var("TARGET").unwrap()]);
    rustc.args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    // The others are for the binary: a fuzzer's or a sanitizer's would need its runtime in the job.
    let flags = var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default().replace("-C\x1f", "-C");
    let is_wanted = |flag: &&str| ["-Clink", "--remap-path-prefix="].iter().any(|it| flag.starts_with(it));
    rustc.args(flags.split('\x1f').filter(is_wanted));
    rustc.arg("-o").arg(PathBuf::from(var_os("OUT_DIR").unwrap()).join("libnccl-profiler-collbench.so"));
    assert!(rustc.status().unwrap().success(), "{rustc:?} failed");
}
