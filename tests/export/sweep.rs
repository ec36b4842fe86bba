//! Running the binary, and reading the folder that it writes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use tempfile::TempDir;

/// A few cells with both kinds of step.
pub const SMALL: &str = "--sizes 4K,64K --algorithms ring,tree --protocols ll,simple --channels 1,2";

/// The binary, deaf to the variables that would send its spans elsewhere, and to those of NCCL.
pub fn collbench() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_collbench"));
    let is_heard = |name: &[u8]| name.starts_with(b"OTEL_") || name.starts_with(b"NCCL_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_heard(name.as_encoded_bytes())) {
        command.env_remove(name);
    }
    command
}

/// Runs a command that must end with `code`, and returns its (standard output, standard error).
pub fn expect(code: i32, command: &mut Command) -> (String, String) {
    let Output { status, stdout, stderr } =
        command.output().unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
    let (stdout, stderr) = (String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap());
    assert_eq!(status.code(), Some(code), "{command:?}\n{stdout}\n{stderr}");
    (stdout, stderr)
}

/// A run folder that is removed with this value.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// A folder that a sweep of `flags` has filled.
    pub fn swept(flags: &str) -> Self {
        let folder = Self::new();
        expect(0, &mut folder.sweep(flags));
        folder
    }

    /// A sweep into this folder, of four CPU ranks on two virtual nodes.
    pub fn sweep(&self, flags: &str) -> Command {
        let mut command = collbench();
        command.args("sweep --backend cpu --ranks 4 --virtual-nodes 2 --cell-time 1ms".split(' '));
        command.args(flags.split_whitespace()).arg("--out").arg(self.path());
        command
    }

    pub fn export(&self, flags: &str) -> Command {
        let mut command = collbench();
        command.arg("export").arg(self.path()).args(flags.split_whitespace()).current_dir(self.path());
        command
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub fn id(&self) -> String {
        let manifest: serde_json::Value =
            serde_json::from_slice(&std::fs::read(self.file("run.json")).unwrap()).unwrap();
        manifest["id"].as_str().unwrap().to_owned()
    }

    pub fn table(&self, name: &str) -> Vec<BTreeMap<String, String>> {
        csv::Reader::from_path(self.file(name)).unwrap().deserialize().map(Result::unwrap).collect()
    }

    /// The sum of a column of `steps.csv` over one phase.
    pub fn sum(&self, column: &str, source: &str, phase: &str) -> u64 {
        let lines = self
            .table("steps.csv")
            .into_iter()
            .filter(|line| line["source"] == source && line["phase"] == phase);
        lines.map(|line| line[column].parse::<u64>().unwrap()).sum()
    }

    /// The number of (kernel, proxy) steps in `steps.csv`, neither of which may be 0.
    pub fn steps(&self) -> (u64, u64) {
        let kernel = self.sum("steps", "kernel", "move");
        let proxy = self.sum("steps", "proxy", "send_wire") + self.sum("steps", "proxy", "recv_wait");
        assert!(kernel > 0 && proxy > 0, "{kernel} kernel steps and {proxy} proxy steps");
        (kernel, proxy)
    }
}
