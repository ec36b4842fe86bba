//! Where NVIDIA's libraries may be installed, and how they are loaded at run time.

use std::cmp::Reverse;
use std::error::Error as _;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use collbench_core::{Error, Result};
use libloading::Library;

/// The paths to try, best first. As in PyTorch, a preloaded library comes first, then the wheels of the environment
/// that the program is installed in, and then the loader's own search. CUDA toolkits and other environments follow.
///
/// `wheel_folders` are where a wheel puts the library, below `nvidia/`. Python is started only if it comes to that.
pub fn candidates(names: &[&str], wheel_folders: &[&str]) -> impl Iterator<Item = PathBuf> {
    let in_wheels =
        |packages: PathBuf| wheel_folders.iter().map(move |folder| packages.join("nvidia").join(folder));
    let own = own_environment();
    // Only its Python knows of the packages that an environment inherits from another.
    let inherited = own.clone().into_iter().flat_map(|root| python_path(&root.join("bin/python3")));
    let own_wheels = own.clone().into_iter().flat_map(site_packages).chain(inherited).flat_map(in_wheels);
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let environments = active
        .chain(own)
        .flat_map(move |root| site_packages(root.clone()).flat_map(in_wheels).chain([root.join("lib")]));
    let others = toolkits()
        .flat_map(|toolkit| ["lib64", "lib"].map(|folder| toolkit.join(folder)))
        .chain(environments)
        .chain([Path::new("python3")].into_iter().flat_map(python_path).flat_map(in_wheels));
    let folders = own_wheels
        .filter(|folder| folder.is_dir())
        .chain([PathBuf::new()])
        .chain(others.filter(|folder| folder.is_dir()));
    let preloaded = names.iter().filter(|name| is_loaded(name)).map(PathBuf::from);
    preloaded.chain(folders.flat_map(|folder| names.iter().map(move |name| folder.join(name))))
}

/// One of CUDA's libraries.
pub(super) struct CudaLibrary {
    /// Its name without a version.
    pub file: &'static str,
    /// The environment variable that can give its path.
    pub variable: &'static str,
    /// Its Python package, and the package's folder before CUDA 13.
    pub wheel: &'static str,
    pub wheel_folder: &'static str,
    /// How to say that it is missing.
    pub missing: &'static str,
}

impl CudaLibrary {
    /// Opens the file that its variable names, or else the first of the [`candidates`] that opens. To pass over one
    /// that is there but does not suit, `open` gives [`Error::Unsupported`].
    pub fn find<T>(&self, open: impl Fn(&Path) -> Result<T>) -> Result<T> {
        let Self { file, variable, wheel_folder, .. } = *self;
        if let Some(path) = std::env::var_os(variable) {
            return open(Path::new(&path)).map_err(|cause| Error::invalid(variable, cause));
        }
        let names = [&format!("{file}.13"), &format!("{file}.12"), file];
        self.first_of(candidates(&names, &["cu13/lib", wheel_folder]), open)
    }

    pub fn first_of<T>(
        &self,
        paths: impl Iterator<Item = PathBuf>,
        open: impl Fn(&Path) -> Result<T>,
    ) -> Result<T> {
        let (Self { file, variable, wheel, missing, .. }, mut tried) = (self, Vec::new());
        for path in paths {
            match open(&path) {
                Ok(library) => return Ok(library),
                Err(Error::Unsupported(cause)) => tried.push(format!("{}: {cause}", path.display())),
                Err(_) => {}
            }
        }
        let fault = if tried.is_empty() {
            missing.to_string()
        } else {
            format!("no {file} suits ({})", tried.join("; "))
        };
        let advice =
            format!("install the CUDA toolkit or `pip install {wheel}`, or set {variable} to its path");
        Err(Error::Unsupported(format!("{fault}: {advice}")))
    }
}

/// The path in an environment variable, unless it is empty.
pub(super) fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Those that a variable or `nvcc` on the path points to, as after `module load`, and then those in the usual places.
fn toolkits() -> impl Iterator<Item = PathBuf> {
    let named = ["NCCL_HOME", "CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable);
    let path = variable("PATH").unwrap_or_default();
    let nvcc = std::env::split_paths(&path).find_map(|folder| folder.join("nvcc").canonicalize().ok());
    let local = std::fs::read_dir("/usr/local").into_iter().flatten().flatten();
    let mut numbered = Vec::from_iter(local.filter_map(|entry| {
        let name = entry.file_name();
        let release = name.to_str()?.strip_prefix("cuda-")?.split('.').map(|part| part.parse().ok());
        Some((Reverse(release.collect::<Option<Vec<u32>>>()?), entry.path()))
    }));
    numbered.sort();
    named
        .chain(nvcc.and_then(|nvcc| nvcc.ancestors().nth(2).map(PathBuf::from)))
        .chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from))
        .chain(numbered.into_iter().map(|(_, folder)| folder))
}

/// The folder above the program's `bin/`.
fn own_environment() -> Option<PathBuf> {
    let program = std::env::current_exe().ok()?;
    program.parent().filter(|folder| folder.ends_with("bin"))?.parent().map(PathBuf::from)
}

/// Where an environment keeps its own packages.
fn site_packages(root: PathBuf) -> impl Iterator<Item = PathBuf> {
    let pythons = std::fs::read_dir(root.join("lib")).into_iter().flatten().flatten();
    pythons.map(|python| python.path().join("site-packages"))
}

/// The folders in which this Python looks for packages, if there is such a program.
fn python_path(python: &Path) -> Vec<PathBuf> {
    let script = "import sys; print(*sys.path, sep='\\n')";
    let output = Command::new(python).args(["-c", script]).stdin(Stdio::null()).output();
    let listed =
        output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    listed.lines().map(PathBuf::from).filter(|folder| folder.is_absolute()).collect()
}

fn is_loaded(name: &str) -> bool {
    // SAFETY: with `RTLD_NOLOAD` nothing is loaded, so no initialiser runs.
    unsafe { libloading::os::unix::Library::open(Some(name), libc::RTLD_NOLOAD | libc::RTLD_LAZY) }.is_ok()
}

/// The error is the loader's own.
///
/// # Safety
/// Loading runs the library's initialisers, so it must be one that the user has installed or named.
pub unsafe fn load(path: &Path) -> Result<Library> {
    // SAFETY: the caller vouches for the library.
    unsafe { Library::new(path) }.map_err(|cause| {
        Error::Invalid(cause.source().map_or_else(|| cause.to_string(), ToString::to_string))
    })
}

/// The function of this name.
///
/// # Safety
/// `F` must be the function's signature, and must not be called once the library is unloaded.
pub unsafe fn function<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type.
    let symbol = unsafe { library.get::<F>(name.as_bytes()) };
    symbol.map(|symbol| *symbol).map_err(|_| Error::Invalid(format!("the library has no function {name}")))
}

/// Declares a structure that holds a library and its functions, under their C names.
macro_rules! functions {
    ($api:ident { $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)+ }) => {
        #[allow(non_snake_case)]
        pub struct $api {
            $(pub $name: unsafe extern "C" fn($($argument: $type),*) $(-> $result)?,)+
            _library: libloading::Library,
        }

        impl $api {
            /// # Safety
            /// The declarations must be those of the library's header.
            pub unsafe fn new(library: libloading::Library) -> collbench_core::Result<Self> {
                use $crate::device::libraries::function;
                // SAFETY: the caller vouches for the types, and the library stays loaded beside its functions.
                unsafe { Ok(Self { $($name: function(&library, stringify!($name))?,)+ _library: library }) }
            }
        }
    };
}
pub(crate) use functions;
