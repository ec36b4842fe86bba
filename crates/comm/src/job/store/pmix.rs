//! PMIx, which Open MPI and `srun --mpi=pmix` speak. Its library is loaded at run time.

use std::ffi::{CStr, CString, c_char, c_int};
use std::io;
use std::path::PathBuf;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::{KEY, StoreClient, unusable};

const LIBRARY: &str = "libpmix.so.2";

/// These, and the types below, are those of `pmix_common.h`.
const BOOL: u16 = 1;
const STRING: u16 = 3;
const GLOBAL_SCOPE: u8 = 3;
const COLLECT_DATA: &[u8] = b"pmix.collect";

#[derive(Clone, Copy)]
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    /// A union, whose members all start at the first word.
    data: [usize; 3],
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

type Init = unsafe extern "C" fn(*mut Process, *const Info, usize) -> c_int;
type Put = unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int;
type Commit = unsafe extern "C" fn() -> c_int;
type Fence = unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int;
type Get = unsafe extern "C" fn(*const Process, *const c_char, *const Info, usize, *mut *mut Value) -> c_int;
type Finalize = unsafe extern "C" fn(*const Info, usize) -> c_int;

pub fn share(client: &StoreClient) -> io::Result<String> {
    let library = load()?;
    let mut own = Process { namespace: [0; 256], rank: 0 };
    // SAFETY: the signatures are those of pmix.h, `own` is an out-pointer, and the lists of options are empty.
    unsafe {
        let (init, finalize): (Init, Finalize) = (function(library, "Init")?, function(library, "Finalize")?);
        check("Init", init(&mut own, std::ptr::null(), 0)).map_err(unusable)?;
        let text = exchange(library, own, client);
        // Open MPI takes an exit without this for a crash.
        let finalized = check("Finalize", finalize(std::ptr::null(), 0));
        text.and_then(|text| finalized.map(|()| text))
    }
}

fn exchange(library: &Library, own: Process, client: &StoreClient) -> io::Result<String> {
    let key = CString::new(KEY)?;
    let mut collect = Info { key: [0; 512], flags: 0, value: Value { kind: BOOL, data: [1, 0, 0] } };
    collect.key[..COLLECT_DATA.len()].copy_from_slice(COLLECT_DATA);
    // SAFETY: the signatures are those of pmix.h, and the library copies what it is given before it returns.
    // The value that it returns is read only if it says that it is a string, and is never freed.
    unsafe {
        if let Some(text) = &client.text {
            let text = CString::new(text.as_str())?;
            let mut value = Value { kind: STRING, data: [text.as_ptr() as usize, 0, 0] };
            check("Put", function::<Put>(library, "Put")?(GLOBAL_SCOPE, key.as_ptr(), &mut value))?;
        }
        check("Commit", function::<Commit>(library, "Commit")?())?;
        check("Fence", function::<Fence>(library, "Fence")?(std::ptr::null(), 0, &collect, 1))?;
        let (first, mut value) = (Process { rank: 0, ..own }, std::ptr::null_mut());
        check(
            "Get",
            function::<Get>(library, "Get")?(&first, key.as_ptr(), std::ptr::null(), 0, &mut value),
        )?;
        match value.as_ref() {
            Some(&Value { kind: STRING, data: [text, ..] }) if text != 0 => {
                Ok(CStr::from_ptr(text as *const c_char).to_string_lossy().into_owned())
            }
            _ => Err(io::Error::other("PMIx_Get gave no text")),
        }
    }
}

/// The library stays loaded, since its threads may outlive its last call.
fn load() -> io::Result<&'static Library> {
    // Open MPI's own copy comes first, because it surely matches the server.
    let beside_mpirun =
        std::env::var_os("OPAL_PREFIX").map(|prefix| PathBuf::from(prefix).join("lib").join(LIBRARY));
    // SAFETY: loading runs only the library's own initialisers. Its plugins need its symbols to be global.
    let open = |path: PathBuf| unsafe { Library::open(Some(&path), RTLD_NOW | RTLD_GLOBAL) }.ok();
    let library = beside_mpirun.into_iter().chain([LIBRARY.into()]).find_map(open);
    Ok(Box::leak(Box::new(library.ok_or_else(|| unusable(format!("{LIBRARY} was not found")))?)))
}

/// # Safety
/// `F` must be the signature of `PMIx_` and `name`.
unsafe fn function<F: Copy>(library: &Library, name: &str) -> io::Result<F> {
    // SAFETY: the caller vouches for the type.
    unsafe { library.get::<F>(format!("PMIx_{name}").as_bytes()) }.map(|symbol| *symbol).map_err(unusable)
}

fn check(name: &str, status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::other(format!("PMIx_{name} returned {status}"))) }
}
