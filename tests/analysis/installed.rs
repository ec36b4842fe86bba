//! What an installed binary offers beside its main job.

use std::fs;
use std::process::Command;

use crate::collbench;

#[test]
fn examples_are_offered_when_missed_and_never_replace_an_edit() {
    let dir = tempfile::tempdir().unwrap();
    let missed = collbench(dir.path(), "sweep --config configs/quick.toml");
    assert!(missed.code == 2 && missed.stderr.contains("`collbench examples` writes"), "{}", missed.stderr);
    assert!(collbench(dir.path(), "examples").expect(0).contains("wrote ./dashboards/json/sweep.json"));
    let config = dir.path().join("configs/quick.toml");
    fs::write(&config, "ranks = 2").unwrap();
    fs::remove_file(dir.path().join("dashboards/compose.yml")).unwrap();
    assert_eq!(
        collbench(dir.path(), "examples --json").expect(0).parse::<serde_json::Value>().unwrap(),
        serde_json::json!({"kept": ["./configs/quick.toml"], "written": ["./dashboards/compose.yml"]})
    );
    let compose = fs::read_to_string(dir.path().join("dashboards/compose.yml")).unwrap();
    assert_eq!(compose, include_str!("../../dashboards/compose.yml"));
    assert_eq!(fs::read_to_string(config).unwrap(), "ranks = 2");
}

#[test]
fn bash_completes_a_flag_and_every_command_has_a_man_page() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("completions"), collbench(dir.path(), "completions bash").expect(0)).unwrap();
    let script = "source ./completions; COMP_WORDS=(collbench sweep --proto); COMP_CWORD=2; \
                  _collbench collbench --proto sweep; echo $COMPREPLY";
    let completed = Command::new("bash").args(["-c", script]).current_dir(&dir).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&completed.stdout), "--protocols\n");

    assert!(collbench(dir.path(), "man").expect(0).contains(".TH collbench 1"));
    collbench(dir.path(), "man --out man1").expect(0);
    let page = |name| fs::read_to_string(dir.path().join(format!("man1/collbench-{name}.1"))).unwrap();
    let commands = "sweep perf tune compare report explain msccl msccl-check msccl-export msccl-show topo topo-show \
                    topo-graph topo-channels topo-predict export doctor examples completions man";
    for command in commands.split_whitespace() {
        assert!(page(command).contains(&format!(".TH collbench-{command} 1")), "{command}");
    }
    assert!(page("sweep").contains(r"\-\-protocols") && page("msccl-check").contains("Examples"));
}

/// `doctor`'s words, with only this variable to go by.
fn found_through(variable: &str, folder: &std::path::Path) -> String {
    let mut doctor = Command::new(env!("CARGO_BIN_EXE_collbench"));
    let output = doctor.arg("doctor").env_clear().env(variable, folder).output().unwrap();
    String::from_utf8(output.stdout).unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
#[ignore = "needs a machine whose loader has no NVRTC of its own"]
fn doctor_finds_nvrtc_in_toolkits_and_wheels_of_either_release() {
    let wheels = "lib/python3.12/site-packages/nvidia";
    for (variable, below, folder, major) in [
        ("CUDA_HOME", "", "lib64".into(), 12),
        ("PATH", "bin", "lib64".into(), 13),
        ("CONDA_PREFIX", "", "lib".into(), 13),
        ("VIRTUAL_ENV", "", format!("{wheels}/cuda_nvrtc/lib"), 12),
        ("VIRTUAL_ENV", "", format!("{wheels}/cu13/lib"), 13),
    ] {
        let root = tempfile::tempdir().unwrap();
        let [programs, libraries] = ["bin", &folder].map(|name| root.path().join(name));
        [&programs, &libraries].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
        fs::write(programs.join("nvcc"), "").unwrap();
        let source = root.path().join("nvrtc.c");
        let version = format!("int nvrtcVersion(int *a, int *b) {{ *a = {major}; *b = 77; return 0; }}");
        let others = "CreateProgram CompileProgram GetCUBINSize GetCUBIN GetProgramLogSize GetProgramLog DestroyProgram";
        let others = others.split(' ').map(|name| format!("int nvrtc{name}(void) {{ return 1; }}"));
        fs::write(&source, version + &String::from_iter(others)).unwrap();
        let mut compiler = Command::new("cc");
        compiler
            .args(["-shared", "-fPIC", "-o"])
            .arg(libraries.join(format!("libnvrtc.so.{major}")))
            .arg(source);
        assert!(compiler.status().unwrap().success());
        let found = found_through(variable, &root.path().join(below));
        assert!(found.contains(&format!("NVRTC {major}.77")), "{variable}, {folder}: {found}");
    }
}
