//! The README's commands, run in its order from an empty folder, as after `cargo install`.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use crate::stand_in::stand_in_nccl;
use crate::{collbench, tests_folder};

/// Two real runs of one command.
const REPEATS: [&str; 2] = ["repeats/graph-1.csv", "repeats/graph-2.csv"];

/// Stands for the reader's own workload, on the ranks and at the size of the shrunken sweeps.
const WORKLOAD: &str = "collective,ranks,bytes,calls\nallreduce,4,1K,100\n";

/// The lines of its shell blocks, apart from cargo's.
fn commands() -> Vec<String> {
    let text = include_str!("../../README.md").replace("\\\n", "");
    let scripts = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let lines = scripts.flat_map(str::lines).map(|line| line.split(" # ").next().unwrap().trim());
    lines.filter(|line| !line.is_empty() && !line.starts_with("cargo ")).map(String::from).collect()
}

/// The command for one machine without a GPU: with no launcher or training job, small sizes and the test's own ports.
fn shrink(command: &str, collector: &str) -> String {
    let mut words = Vec::from_iter(command[command.find("collbench ").expect(command)..].split_whitespace());
    if let Some(at) = words.iter().position(|word| *word == "--") {
        words.splice(at + 1.., ["/bin/echo", "trained"]);
    }
    for at in 1..words.len() {
        words[at] = match words[at - 1] {
            "--sizes" | "-e" => "1K",
            "--listen" => "127.0.0.1:0",
            "--otlp" => collector,
            _ => words[at],
        };
    }
    let defaults: &[[&str; 2]] = match words[1] {
        // The stand-in for NCCL has no 16-bit floats.
        "sweep" => &[
            ["--backend", "cpu"],
            ["--sizes", "1K"],
            ["--channels", "2"],
            ["--protocols", "simple"],
            ["--dtypes", "f32"],
            ["--cell-time", "0s"],
        ],
        "perf" => &[["--backend", "cpu"], ["-n", "2"]],
        _ => &[],
    };
    words.extend(defaults.iter().filter(|[flag, _]| !command.contains(&format!(" {flag} "))).flatten());
    // Pairs of nodes need more than one.
    if command.contains("acceptance.toml") {
        words.extend(["--virtual-nodes", "2"]);
    }
    words.join(" ")
}

/// The URL of a collector that accepts everything.
fn start_collector() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            _ = socket.read(&mut [0; 4096]);
            _ = socket.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
            _ = std::io::copy(&mut socket, &mut std::io::sink());
        }
    });
    url
}

/// Puts two of the tests' tables where the README has the reader's own runs.
fn place_runs(home: &Path, tables: [&str; 2]) {
    for (name, table) in ["results/old", "results/new"].into_iter().zip(tables) {
        std::fs::create_dir_all(home.join(name)).unwrap();
        std::fs::copy(tests_folder().join("data").join(table), home.join(name).join("results.csv")).unwrap();
    }
}

#[test]
fn the_readmes_gate_passes_a_repeat_and_fails_a_loss() {
    let (home, commands) = (tempfile::tempdir().unwrap(), commands());
    let gate = commands.iter().find_map(|command| command.strip_prefix("collbench compare ")).unwrap();
    let gate = |code| collbench(home.path(), &format!("compare {gate}")).expect(code);
    place_runs(home.path(), REPEATS);
    let text = gate(0);
    assert!(
        text.contains("Of 64 cells in both runs, 0 slower and 0 faster") && text.contains("Passed"),
        "{text}"
    );
    place_runs(home.path(), ["faults/scattered-loss-before.csv", "faults/scattered-loss-a.csv"]);
    assert!(gate(1).ends_with("FAILED: 3 cells slower by 10% or more.\n"));
}

#[test]
fn every_command_of_the_readme_succeeds() {
    let (home, collector) = (tempfile::tempdir().unwrap(), start_collector());
    let installed = home.path().join("installed");
    std::fs::create_dir(&installed).unwrap();
    symlink(env!("CARGO_BIN_EXE_collbench"), installed.join("collbench")).unwrap();
    symlink(stand_in_nccl(23207), installed.join("libnccl.so.2")).unwrap();
    place_runs(home.path(), REPEATS);
    symlink(tests_folder().join("data/faults/pairs-a"), home.path().join("logs")).unwrap();
    std::fs::write(home.path().join("job.csv"), WORKLOAD).unwrap();
    let records = crate::job::folder_of_dumps([4; 3]);
    symlink(records.path(), home.path().join("records")).unwrap();

    let commands = Vec::from_iter(commands().iter().map(|command| shrink(command, &collector)));
    let shown = BTreeSet::from_iter(commands.iter().filter_map(|command| command.split(' ').nth(1)));
    assert_eq!(
        Vec::from_iter(shown).join(" "),
        "compare doctor examples explain export job msccl perf report sweep topo tune watch"
    );
    for command in &commands {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", command]).current_dir(home.path());
        let output = shell.env("PATH", &installed).env("LD_LIBRARY_PATH", &installed).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && !output.stdout.is_empty(), "{command}: {stderr}");
        let words = Vec::from_iter(command.split(' '));
        for written in words.windows(2).filter(|two| ["--out", "--perfetto"].contains(&two[0])) {
            assert!(home.path().join(written[1]).exists(), "{command}");
        }
    }
}
