//! What an installed binary offers beside its main job.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use crate::collbench;
use crate::stand_in::stand_in_nccl;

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
fn found_through(program: &Path, variable: &str, path: &Path) -> String {
    let output = Command::new(program).arg("doctor").env_clear().env(variable, path).output().unwrap();
    String::from_utf8(output.stdout).unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn an_installed_binary_takes_the_nccl_that_pytorch_would_in_its_environment() {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let place = |version, folder: &str| {
        let library = dir.path().join(folder).join("libnccl.so.2");
        fs::create_dir_all(library.parent().unwrap()).unwrap();
        fs::copy(stand_in_nccl(version), &library).unwrap();
        library
    };
    let [program, python] = ["collbench", "python3"].map(|name| dir.path().join("venv/bin").join(name));
    fs::create_dir_all(dir.path().join("venv/bin")).unwrap();
    fs::hard_link(env!("CARGO_BIN_EXE_collbench"), &program).unwrap();
    fs::write(&python, format!("#!/bin/sh\necho '{}/inherited'\n", dir.path().display())).unwrap();
    fs::set_permissions(&python, fs::Permissions::from_mode(0o755)).unwrap();
    let system = place(23207, "system");
    let expect = |variable, path: &Path, library: &Path| {
        let found = found_through(&program, variable, path);
        assert!(found.contains(&format!("NCCL's path {}", library.display())), "{found}");
    };

    let loaders_path = system.parent().unwrap();
    expect("LD_LIBRARY_PATH", loaders_path, &system);
    let inherited = place(22703, "inherited/nvidia/nccl/lib");
    expect("LD_LIBRARY_PATH", loaders_path, &inherited);
    let own = place(22703, "venv/lib/python3.12/site-packages/nvidia/nccl/lib");
    expect("LD_LIBRARY_PATH", loaders_path, &own);
    // The loader knows a preloaded library by the name that is written in it.
    let preloaded = dir.path().join("preloaded.so");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-DVERSION=23207", "-Wl,-soname,libnccl.so.2", "-o"]).arg(&preloaded);
    compiler.arg(crate::tests_folder().join("peers/stand_in_nccl.c")).args(["-ldl", "-lpthread"]);
    assert!(compiler.status().unwrap().success());
    expect("LD_PRELOAD", &preloaded, &preloaded);
}

#[test]
fn our_own_libnccl_is_never_taken_for_nccl() {
    let dir = tempfile::tempdir().unwrap();
    let preloaded = dir.path().join("libnccl.so");
    // The stand-in, with the name that ours exports.
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-DVERSION=23207", "-Wl,-soname,libnccl.so.2", "-o"]).arg(&preloaded);
    compiler.arg("-Wl,--defsym=collbenchLibnccl=ncclGetVersion");
    compiler.arg(crate::tests_folder().join("peers/stand_in_nccl.c")).args(["-ldl", "-lpthread"]);
    assert!(compiler.status().unwrap().success());
    let found = found_through(Path::new(env!("CARGO_BIN_EXE_collbench")), "LD_PRELOAD", &preloaded);
    assert!(found.contains("NCCL missing") && found.contains("is collbench's own libnccl"), "{found}");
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
        let others = "GetNumSupportedArchs GetSupportedArchs CreateProgram CompileProgram GetCUBINSize GetCUBIN \
                      GetProgramLogSize GetProgramLog DestroyProgram";
        let others = others.split(' ').map(|name| format!("int nvrtc{name}(void) {{ return 1; }}"));
        fs::write(&source, version + &String::from_iter(others)).unwrap();
        let mut compiler = Command::new("cc");
        compiler
            .args(["-shared", "-fPIC", "-o"])
            .arg(libraries.join(format!("libnvrtc.so.{major}")))
            .arg(source);
        assert!(compiler.status().unwrap().success());
        let found =
            found_through(Path::new(env!("CARGO_BIN_EXE_collbench")), variable, &root.path().join(below));
        assert!(found.contains(&format!("NVRTC {major}.77")), "{variable}, {folder}: {found}");
    }
}
