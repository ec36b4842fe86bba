//! Hands a target to libFuzzer, which `scripts/fuzz` links in.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};

type Target<'a> = &'a mut dyn FnMut(&[u8]);

thread_local! {
    /// libFuzzer's callback takes no context.
    static TARGET: Cell<*mut ()> = const { Cell::new(std::ptr::null_mut()) };
}

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        count: *mut c_int,
        arguments: *mut *const *const c_char,
        callback: unsafe extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
}

/// `FUZZ_CORPUS` is the folder of inputs, and `FUZZ_OPTIONS` holds libFuzzer's flags. It ends the process.
pub fn run(seeds: &[&[u8]], mut target: impl FnMut(&[u8])) {
    let [corpus, options] = ["FUZZ_CORPUS", "FUZZ_OPTIONS"].map(|name| std::env::var(name).expect(name));
    for (number, seed) in seeds.iter().enumerate() {
        std::fs::write(format!("{corpus}/seed-{number}"), seed).unwrap();
    }
    let words = ["fuzz", &corpus].into_iter().chain(options.split_whitespace());
    let words = Vec::from_iter(words.map(|word| CString::new(word).unwrap()));
    let pointers = Vec::from_iter(words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]));
    let mut target: Target = &mut target;
    TARGET.set((&raw mut target).cast());
    // SAFETY: the arguments are those of a C `main`, and they and the target outlive the call.
    unsafe { LLVMFuzzerRunDriver(&mut (words.len() as c_int), &mut pointers.as_ptr(), take_input) };
}

/// A panic cannot unwind out of it and so aborts, which libFuzzer takes for a crash.
unsafe extern "C" fn take_input(bytes: *const u8, length: usize) -> c_int {
    // SAFETY: libFuzzer calls this on the thread of `run`, with an allocation of that length.
    let (target, input) =
        unsafe { (&mut *TARGET.get().cast::<Target>(), std::slice::from_raw_parts(bytes, length)) };
    target(input);
    0
}
