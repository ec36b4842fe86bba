//! Gives the library NCCL's name, so that a program which needs `libnccl.so.2` takes a preloaded copy for it.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl.so.2");
}
