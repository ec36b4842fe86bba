//! Puts into the binary what would otherwise be files to install: the NCCL plugins, exported where NCCL looks
//! for them, and the report's plotting library.

use std::io::Write;
use std::path::PathBuf;

use base64::Engine;

#[path = "plugins/compile.rs"]
mod compile;

const PLUGINS: [&str; 6] = [
    "ncclTunerPlugin_v3",
    "ncclTunerPlugin_v4",
    "ncclProfiler_v1",
    "ncclProfiler_v2",
    "ncclProfiler_v3",
    "ncclProfiler_v4",
];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    compile::tuner_plugin();
    pack_plotly();
    for symbol in PLUGINS {
        println!("cargo::rustc-link-arg-bins=-Wl,--undefined={symbol},--export-dynamic-symbol={symbol}");
    }
}

/// Every report carries plotly.js, so it is compressed once, here. The crate's second script, MathJax, is left out.
fn pack_plotly() {
    let scripts = plotly::Plot::offline_js_sources();
    let first = scripts.split_once('>').and_then(|(_, rest)| rest.split_once("</script>"));
    let (script, _) =
        first.filter(|(script, _)| script.contains("plotly.js v")).expect("plotly.js comes first");
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    let packed = gzip.write_all(script.as_bytes()).and_then(|()| gzip.finish()).expect("writing to memory");
    let path =
        PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("plotly.js.gz.base64");
    std::fs::write(path, base64::prelude::BASE64_STANDARD.encode(packed)).expect("OUT_DIR is writable");
}
