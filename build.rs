//! Exports the NCCL plugins from the binary, where NCCL looks for them. So there is no file to install.

const EXPORTED: [&str; 7] = [
    "ncclTunerPlugin_v3",
    "ncclTunerPlugin_v4",
    "ncclProfiler_v1",
    "ncclProfiler_v2",
    "ncclProfiler_v3",
    "ncclProfiler_v4",
    // It stands in for the C library's.
    "getenv",
];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    for symbol in EXPORTED {
        println!("cargo::rustc-link-arg-bins=-Wl,--undefined={symbol},--export-dynamic-symbol={symbol}");
    }
}
