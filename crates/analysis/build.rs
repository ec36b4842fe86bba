//! Builds what the advice and the report carry: the tuner plugin, so that `tune` needs no compiler where it runs, and
//! the plotting library.

use std::io::Write;
use std::path::PathBuf;

use base64::Engine;

const SOURCE: &str = "src/tune/files/plugin.c";
/// No library is linked, so the plugin loads whatever C library a job's container has.
const FLAGS: [&str; 8] =
    ["-shared", "-fPIC", "-O2", "-s", "-nostdlib", "-ffreestanding", "-fno-stack-protector", "-Wl,-z,defs"];

fn main() {
    compile_tuner_plugin();
    pack_plotly();
}

fn compile_tuner_plugin() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let plugin = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("tuner.so");
    let mut compiler = cc::Build::new().get_compiler().to_command();
    let status = compiler.args(FLAGS).arg(SOURCE).arg("-o").arg(plugin).status();
    assert!(status.as_ref().is_ok_and(|status| status.success()), "{compiler:?} failed: {status:?}");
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
