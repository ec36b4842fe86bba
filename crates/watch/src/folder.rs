//! The private folder through which a job finds the plugin and the watcher.

use std::ffi::OsString;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use collbench_core::settings::PROFILER_PLUGIN;
use collbench_core::{Error, Result};
use collbench_profiler::watch::{FOLDER_VARIABLE, SHARED_OBJECT, SOCKET_FILE};
use tempfile::TempDir;

const PLUGIN_FILE: &str = "libnccl-profiler-collbench.so";

/// Dropping it removes the folder.
pub struct Folder {
    folder: TempDir,
    listener: UnixListener,
}

impl Folder {
    /// A temporary folder may be full, forbid running code, or be too deep for a socket's name. So several are tried.
    pub fn create() -> Result<Self> {
        let first = std::env::temp_dir();
        Self::create_in(&first)
            .or_else(|cause| {
                let mut others = ["/tmp", "/var/tmp", "/dev/shm"].into_iter();
                others.find_map(|other| Self::create_in(other.as_ref()).ok()).ok_or(cause)
            })
            .map_err(|cause| Error::failed(format!("putting the plugin in {}", first.display()), cause))
    }

    fn create_in(parent: &Path) -> io::Result<Self> {
        let private = std::fs::Permissions::from_mode(0o700);
        let folder =
            tempfile::Builder::new().prefix("collbench-watch-").permissions(private).tempdir_in(parent)?;
        let plugin = folder.path().join(PLUGIN_FILE);
        std::fs::write(&plugin, SHARED_OBJECT)?;
        // SAFETY: it is our own library, and does nothing until NCCL calls it.
        unsafe { libloading::Library::new(&plugin) }.map_err(io::Error::other)?;
        let listener = UnixListener::bind(folder.path().join(SOCKET_FILE))?;
        listener.set_nonblocking(true)?;
        Ok(Self { folder, listener })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn environment(&self) -> [(&'static str, OsString); 2] {
        let plugin: PathBuf = self.path().join(PLUGIN_FILE);
        [(PROFILER_PLUGIN, plugin.into()), (FOLDER_VARIABLE, self.path().into())]
    }

    /// A process that has connected, if any. Its socket never blocks.
    pub fn accept(&self) -> Option<UnixStream> {
        let (socket, _) = self.listener.accept().ok()?;
        socket.set_nonblocking(true).ok().map(|()| socket)
    }
}
