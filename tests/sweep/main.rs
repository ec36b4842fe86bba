//! `collbench sweep` as its users run it. Tests with `gpu` in their name need one.

mod edges;
mod env;
mod faults;
mod mistakes;
mod nccl;
mod nccl_gpu;
mod overlap;
mod runs;
mod split;
#[path = "../peers/stand_in.rs"]
mod stand_in;
mod topology;
mod tune;
mod workload;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

type Row = HashMap<String, String>;

/// A finished command, and its folder.
struct Sweep {
    code: i32,
    stdout: String,
    stderr: String,
    scratch: TempDir,
}

/// On a machine with a GPU and no Rust, it is not where it was built.
fn binary() -> String {
    std::env::var("COLLBENCH_BINARY").unwrap_or(env!("CARGO_BIN_EXE_collbench").into())
}

/// Runs `collbench sweep` with arguments that are split at spaces.
fn sweep(arguments: &str) -> Sweep {
    sweep_with(arguments, &[])
}

fn sweep_with(arguments: &str, environment: &[(&str, &str)]) -> Sweep {
    let scratch = tempfile::tempdir().unwrap();
    let mut command = Command::new(binary());
    command.arg("sweep").args(arguments.split_whitespace()).envs(environment.iter().copied());
    if !arguments.contains("--out") {
        command.arg("--out").arg(scratch.path().join("run"));
    }
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Sweep { code: output.status.code().unwrap(), stdout, stderr, scratch }
}

impl Sweep {
    fn folder(&self) -> PathBuf {
        self.scratch.path().join("run")
    }

    fn table(&self, file: &str) -> Vec<Row> {
        let mut reader =
            csv::Reader::from_path(self.folder().join(file)).unwrap_or_else(|_| panic!("{}", self.stderr));
        reader.deserialize().map(Result::unwrap).collect()
    }

    /// The rows, once the exit code is as expected.
    fn rows(&self, code: i32) -> Vec<Row> {
        assert_eq!(self.code, code, "{}", self.stderr);
        self.table("results.csv")
    }
}

fn corpus() -> PathBuf {
    Path::new(&std::env::var_os("COLLBENCH_CORPUS").expect("COLLBENCH_CORPUS is not set")).into()
}

/// Each row's values in some columns, joined by spaces.
fn columns(rows: &[Row], names: &str) -> Vec<String> {
    rows.iter()
        .map(|row| names.split(' ').map(|name| row[name].as_str()).collect::<Vec<_>>().join(" "))
        .collect()
}
