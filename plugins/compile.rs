//! The part of the build that compiles the tuner plugin, so that `tune` needs no compiler where it runs.

use std::path::PathBuf;

const SOURCE: &str = "plugins/tuner.c";
/// No library is linked, so the plugin loads whatever C library a job's container has.
const FLAGS: [&str; 8] =
    ["-shared", "-fPIC", "-O2", "-s", "-nostdlib", "-ffreestanding", "-fno-stack-protector", "-Wl,-z,defs"];

pub fn tuner_plugin() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let plugin = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("tuner.so");
    let mut compiler = cc::Build::new().get_compiler().to_command();
    let status = compiler.args(FLAGS).arg(SOURCE).arg("-o").arg(plugin).status();
    assert!(status.as_ref().is_ok_and(|status| status.success()), "{compiler:?} failed: {status:?}");
}
