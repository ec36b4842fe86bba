//! The library against NVIDIA's header and symbols, from the wheel whose `nvidia/nccl` folder `COLLBENCH_NCCL` names.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use collbench_run::Run;
use tempfile::TempDir;

fn folder(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set")).into()
}

fn ours() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libnccl.so")
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn symbols(library: &Path) -> BTreeSet<String> {
    let listed = output(Command::new("nm").args(["--dynamic", "--defined-only", "-j"]).arg(library));
    listed.lines().filter(|name| name.starts_with("nccl")).map(String::from).collect()
}

/// `program.c`, linked with NVIDIA's library.
struct Program(TempDir);

impl Program {
    fn build() -> Self {
        let (built, wheel) = (tempfile::tempdir().unwrap(), folder("COLLBENCH_NCCL"));
        let write = |name: &str, text: &str| std::fs::write(built.path().join(name), text).unwrap();
        write("cuda_runtime.h", "#include <stddef.h>\ntypedef void *cudaStream_t, *cudaEvent_t;\n");
        write("cuda_fp16.h", "");
        write("program.c", include_str!("program.c"));
        let mut compiler = Command::new("cc");
        compiler.current_dir(&built).args(["program.c", "-o", "program", "-pthread", "-Werror", "-I.", "-I"]);
        output(compiler.arg(wheel.join("include")).arg(wheel.join("lib/libnccl.so.2")));
        Self(built)
    }

    fn run(&self, check: &str, variables: &[(&str, &str)]) -> String {
        let mut program = Command::new(self.0.path().join("program"));
        program.env("LD_PRELOAD", ours()).envs([("COLLBENCH_BACKEND", "cpu"), ("NCCL_SOCKET_IFNAME", "lo")]);
        output(program.current_dir(&self.0).envs(variables.iter().copied()).arg(check))
    }
}

#[test]
#[ignore = "needs NVIDIA's wheel"]
fn real_library_has_no_function_that_ours_lacks() {
    assert_eq!(symbols(&ours()), symbols(&folder("COLLBENCH_NCCL").join("lib/libnccl.so.2")));
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn it_has_all_that_pytorch_imports_in_the_corpus() {
    let listed =
        std::fs::read_to_string(folder("COLLBENCH_CORPUS").join("jobs/pytorch/torch-nccl-symbols.txt"));
    let imported = BTreeSet::from_iter(listed.unwrap().lines().map(String::from));
    assert!(imported.len() > 30 && imported.is_subset(&symbols(&ours())));
}

#[test]
#[ignore = "needs NVIDIA's wheel"]
fn real_header_serves_every_call() {
    let program = Program::build();
    for check in ["everything", "one thread", "mismatch", "abort"] {
        program.run(check, &[]);
    }
    program.run("everything", &[("COLLBENCH_TRANSPORT", "tcp")]);
}

#[test]
#[ignore = "needs NVIDIA's wheel"]
fn real_header_program_gets_what_a_rank_sent_before_it_left() {
    Program::build().run("leaving", &[("COLLBENCH_TRANSPORT", "tcp")]);
}

/// A ring adds each third of the buffer in another order, and `direct` adds all in the order of the ranks.
#[test]
#[ignore = "needs NVIDIA's wheel"]
fn real_header_program_follows_a_tuner_s_rules() {
    let program = Program::build();
    for (algorithm, sums) in [("ring", "0 0 1 "), ("direct", "1 1 1 ")] {
        std::fs::write(
            program.0.path().join("rules.csv"),
            format!("allreduce,0,4096,{algorithm},simple,1,-1,-1\n"),
        )
        .unwrap();
        assert_eq!(program.run("order", &[("NCCL_TUNER_CONFIG_FILE", "rules.csv")]), sums);
    }
}

#[test]
#[ignore = "needs NVIDIA's wheel"]
fn real_header_program_has_its_steps_recorded() {
    let program = Program::build();
    program.run("everything", &[("COLLBENCH_STEPS", "steps")]);
    let folders = std::fs::read_dir(program.0.path().join("steps")).unwrap();
    let mut runs = Vec::from_iter(folders.map(|folder| Run::open(&folder.unwrap().path()).unwrap()));
    runs.sort_by_key(|run| run.info.devices.len());
    let collectives =
        |run: &Run| Vec::from_iter(run.rows.iter().map(|row| row.cell.collective.name())).join(" ");
    assert_eq!(collectives(&runs[0]), "allgather");
    assert_eq!(
        collectives(&runs[1]),
        "allreduce allreduce reducescatter reduce allgather alltoall broadcast broadcast gather scatter allreduce \
         allreduce sendrecv sendrecv sendrecv sendrecv allreduce"
    );
    assert!(runs.len() == 2 && runs[1].missing.is_empty());
    // No rank ends an all-reduce before all have begun it.
    let steps = runs[1].operations().unwrap().next().unwrap().unwrap().trace.kernel;
    let of = |rank| steps.iter().filter(move |step| step.rank == rank);
    let last_start = (0..3).map(|rank| of(rank).map(|step| step.start_ns).min().unwrap()).max();
    let first_end = (0..3).map(|rank| of(rank).map(|step| step.end_ns()).max().unwrap()).min();
    assert!(last_start < first_end);
}
