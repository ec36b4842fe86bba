//! Jobs of several processes, as users start them. Tests named `real_` need root and the launchers.

#[path = "../peers/address.rs"]
mod address;
mod clocks;
mod doctor;
mod fabric;
mod faults;
mod joining;
mod large;
mod launchers;
mod memory;
mod network;
mod process;
mod resuming;
mod slow;
#[path = "../peers/stand_in.rs"]
mod stand_in;
mod transports;
mod tuning;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use process::{Ended, Process};
use tempfile::TempDir;

type Row = HashMap<String, String>;

/// Two sizes of three candidates.
const SMALL: &str = "--backend cpu --sizes 1K,32K --algorithms ring --channels 2 --cell-time 1ms";
/// It takes minutes, so it is still running when a test strikes.
const ENDLESS: &str = "--backend cpu --sizes 4096..400000:+16 --algorithms ring --channels 1 --cell-time 1ms";
/// Only a hang takes this long, however busy the machine is.
const PATIENCE: Duration = Duration::from_secs(120);

/// A place to meet, and a folder for what a job writes.
struct Site {
    address: String,
    scratch: TempDir,
}

impl Site {
    fn new() -> Self {
        Self { address: address::free_address(), scratch: tempfile::tempdir().unwrap() }
    }

    fn out(&self) -> PathBuf {
        self.scratch.path().join("run")
    }

    /// The command line of a sweep into this site's folder.
    fn sweep(&self, arguments: &str) -> String {
        format!("{} sweep --out {} {arguments}", binary(), self.out().display())
    }

    fn joining(&self, process: usize, processes: usize) -> String {
        format!("--rendezvous {} --rank {process} --world {processes}", self.address)
    }

    /// Starts a job by hand. Each of `own` is one process's further arguments, after any variables.
    fn start(&self, arguments: &str, own: &[&str]) -> Vec<Process> {
        (0..own.len()).map(|process| self.start_one(arguments, own[process], process, own.len())).collect()
    }

    fn start_one(&self, arguments: &str, own: &str, process: usize, processes: usize) -> Process {
        let (variables, flags) = own.split_at(own.find("--").unwrap_or(own.len()));
        let (sweep, joining) = (self.sweep(arguments), self.joining(process, processes));
        Process::start(command(&format!("env {variables} {sweep} {flags} {joining}")))
    }

    fn run(&self, arguments: &str, own: &[&str]) -> Vec<Ended> {
        self.start(arguments, own).into_iter().map(Process::wait).collect()
    }

    fn table(&self, file: &str) -> Vec<Row> {
        let reader = csv::Reader::from_path(self.out().join(file));
        reader.map_or(Vec::new(), |mut reader| reader.deserialize().map_while(Result::ok).collect())
    }

    fn rows(&self) -> Vec<Row> {
        self.table("results.csv")
    }

    fn info(&self) -> serde_json::Value {
        serde_json::from_slice(&std::fs::read(self.out().join("run.json")).unwrap()).unwrap()
    }

    fn wait_for_rows(&self, count: usize) {
        wait_until("rows are written", || self.rows().len() >= count);
    }

    /// The distinct values of some columns, joined by spaces.
    fn distinct(&self, names: &str) -> Vec<String> {
        let values = |row: &Row| Vec::from_iter(names.split(' ').map(|name| row[name].as_str())).join(" ");
        std::collections::BTreeSet::from_iter(self.rows().iter().map(values)).into_iter().collect()
    }
}

/// On a machine with a GPU and no Rust, the binary is not where it was built.
fn binary() -> String {
    std::env::var("COLLBENCH_BINARY").unwrap_or(env!("CARGO_BIN_EXE_collbench").into())
}

/// A command line that is split at spaces.
fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

fn run(line: &str) -> Ended {
    Process::start(command(line)).wait()
}

fn config(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("configs").join(name)
}

fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
fn all_succeed(ended: &[Ended]) {
    ended.iter().for_each(|ended| ended.assert(0, ""));
}
