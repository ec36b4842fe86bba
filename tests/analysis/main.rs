//! The commands that read runs, the installed binary and the README, as their users meet them.

mod advice;
mod compare;
mod floors;
mod formats;
mod gates;
mod installed;
mod job;
mod layers;
mod logs;
mod mishaps;
mod nodes;
mod readme;
mod report;
#[path = "../peers/stand_in.rs"]
mod stand_in;
mod stored;
mod verdict;

use std::path::{Path, PathBuf};
use std::process::Command;

/// A finished command.
struct Outcome {
    code: i32,
    stdout: String,
    stderr: String,
}

/// Runs `collbench` in `dir`, with arguments that are split at spaces.
fn collbench(dir: &Path, arguments: &str) -> Outcome {
    Outcome::of(
        Command::new(env!("CARGO_BIN_EXE_collbench")).current_dir(dir).args(arguments.split_whitespace()),
    )
}

impl Outcome {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code().unwrap(), stdout, stderr }
    }

    /// Standard output, once the exit code is as expected.
    fn expect(self, code: i32) -> String {
        assert_eq!(self.code, code, "{}{}", self.stdout, self.stderr);
        self.stdout
    }
}

fn tests_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests")
}

/// Small inputs that invite a wrong answer. Commands that run there must write nothing.
fn faults() -> PathBuf {
    tests_folder().join("data/faults")
}

/// An nccl-tests log of an all-reduce on two hosts, with the times that `time_us` gives each size.
fn log(version: &str, time_us: impl Fn(u64) -> f64) -> String {
    let mut text = format!(
        "# Collective test starting: all_reduce_perf\n\
         #  Rank  0 Group  0 Pid 1 on one device  0 [0000:18:00] NVIDIA H100\n\
         #  Rank  1 Group  0 Pid 1 on two device  0 [0000:18:00] NVIDIA H100\n\
         NCCL version {version}+cuda12.8\n\
         # size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n"
    );
    for bytes in (10..28).map(|power| 1u64 << power) {
        let (time_us, rate) = (time_us(bytes), bytes as f64 / time_us(bytes) / 1e3);
        let half = format!("{time_us:.2} {rate:.2} {rate:.2} 0");
        text += &format!("{bytes} {} float sum -1 {half} {half}\n", bytes / 4);
    }
    text + "# Out of bounds values : 0 OK\n"
}

/// A folder with `old.log`, and `new.log`, which is a quarter slower from 1 MiB to 4 MiB.
fn two_logs() -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    let usual = |bytes| 20.0 + bytes as f64 / 4e4;
    let slower = |bytes| usual(bytes) * if (1 << 20..=4 << 20).contains(&bytes) { 1.25 } else { 1.0 };
    std::fs::write(dir.path().join("old.log"), log("2.27.5", usual)).unwrap();
    std::fs::write(dir.path().join("new.log"), log("2.30.7", slower)).unwrap();
    dir
}
