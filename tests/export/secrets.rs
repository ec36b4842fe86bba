//! No command lets a secret out, wherever it was given.

use std::fs;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::peers::{Running, eventually, free_address, get};
use crate::sweep::{Folder, collbench, expect};

const ONE_CELL: &str = "--sizes 4K --algorithms ring --protocols ll --channels 1";
const TOKEN: &str = "NCCL_PLUGIN_API_TOKEN";
/// Every secret in these tests holds it.
const MARK: &str = "FAKE123";

/// Runs a command that must end with `code` and print no secret, and gives its standard output and error.
fn discreet(code: i32, command: &mut Command) -> String {
    let (stdout, stderr) = expect(code, command);
    let output = stdout + &stderr;
    assert!(!output.contains(MARK), "{command:?}: {output}");
    output
}

fn assert_no_file_tells(folder: &Folder) {
    for file in fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path()) {
        assert!(!String::from_utf8_lossy(&fs::read(&file).unwrap()).contains(MARK), "{file:?}");
    }
}

fn manifest(folder: &Folder) -> Value {
    fs::read_to_string(folder.file("run.json")).unwrap().parse().unwrap()
}

#[test]
fn a_sweep_records_no_secret_and_resumes_with_another() {
    let (folder, home) = (Folder::new(), Folder::new());
    fs::write(home.file(".nccl.conf"), "NCCL_IB_PKEY=0x8001\nNCCL_DB_PASSWORD=FAKE123\n").unwrap();
    let sweep = |flags: &str, token: &str| {
        let labels = "--label api-key=FAKE123 --label=build=ghp_FAKE123 --label rack=7";
        let mut sweep = folder.sweep(&format!("{ONE_CELL} {labels} {flags}"));
        sweep.env("HOME", home.path()).env(TOKEN, token).env("NCCL_OPTIONS", "user=me,secret=FAKE123");
        sweep
    };
    discreet(0, &mut sweep("--json", MARK));
    assert_no_file_tells(&folder);
    let run = manifest(&folder);
    let settings = run["settings"].as_array().unwrap().iter().map(|it| json!([it["name"], it["value"]]));
    assert_eq!(
        Value::from_iter(settings),
        json!([
            ["NCCL_DB_PASSWORD", "***"],
            ["NCCL_IB_PKEY", "0x8001"],
            ["NCCL_OPTIONS", "***"],
            [TOKEN, "***"]
        ])
    );
    assert_eq!(run["labels"], json!({"api-key": "***", "build": "***", "rack": "7"}));

    fs::remove_file(folder.file("metrics.prom")).unwrap();
    discreet(0, &mut sweep("--resume", "FAKE123-renewed"));
    assert_no_file_tells(&folder);
    let refusal = discreet(2, sweep("--resume", MARK).env("NCCL_OTHER_TOKEN", MARK));
    assert!(refusal.contains("NCCL_OTHER_TOKEN is `***`, but was absent"), "{refusal}");
}

#[test]
fn the_secrets_of_an_older_run_stay_in_its_folder() {
    let folder = Folder::new();
    expect(0, folder.sweep(&format!("{ONE_CELL} --label token=x")).env(TOKEN, "x"));
    for name in ["run.json", "metrics.prom"] {
        let text = fs::read_to_string(folder.file(name)).unwrap();
        assert_eq!(text.matches("***").count(), if name == "run.json" { 3 } else { 1 });
        fs::write(folder.file(name), text.replace("***", MARK)).unwrap();
    }
    let (plain, out) = (Folder::swept(ONE_CELL), Folder::new());
    let reading = |command: &str| {
        let mut reader = collbench();
        reader.arg(command).arg(folder.path()).current_dir(out.path());
        reader
    };
    discreet(0, reading("report").args(["--out", "page.html"]));
    discreet(0, reading("export").args(["--perfetto", "trace.json"]));
    assert_no_file_tells(&out);
    assert!(discreet(0, reading("compare").arg(plain.path())).contains(TOKEN));

    let address = free_address();
    let _export = Running::start(reading("export").args(["--listen", &address]).stdout(Stdio::null()));
    let stored = fs::read_to_string(folder.file("metrics.prom")).unwrap();
    assert_eq!(eventually("the endpoint", || get(&address, "/metrics")), stored.replace(MARK, "***"));
}

#[test]
fn doctor_perf_and_the_report_of_a_log_name_a_secret_setting_and_hide_its_value() {
    let folder = Folder::new();
    let run = |arguments: &str| {
        let mut command = collbench();
        discreet(0, command.args(arguments.split(' ')).env(TOKEN, MARK).current_dir(folder.path()))
    };
    let perf = "perf allreduce --backend cpu -g 2 -b 1K -e 1K -n 1";
    for arguments in ["doctor", "doctor --json", &format!("{perf} --json")] {
        assert!(run(arguments).contains(TOKEN), "{arguments}");
    }
    let setting = format!("n1:1:1 [0] NCCL INFO {TOKEN} set by environment to {MARK}.\n# Using devices\n");
    fs::write(folder.file("perf.log"), run(perf).replace("# Using devices\n", &setting)).unwrap();
    run("report perf.log --out page.html");
    let page = fs::read_to_string(folder.file("page.html")).unwrap();
    assert!(page.contains(TOKEN) && !page.contains(MARK));
}

#[test]
fn processes_that_differ_quote_no_secret() {
    let (folder, address) = (Folder::new(), free_address());
    let process = |rank: u32| {
        let job = format!("--rendezvous {address} --world 2 --rank {rank}");
        let mut sweep = collbench();
        sweep.args(format!("sweep --backend cpu {ONE_CELL} {job}").split(' ')).current_dir(folder.path());
        sweep
    };
    std::thread::scope(|scope| {
        scope.spawn(|| discreet(2, process(1).env(TOKEN, MARK)));
        let refusal = discreet(2, &mut process(0));
        assert!(refusal.contains(&format!("{TOKEN} is `***` for ")), "{refusal}");
    });
}

#[test]
fn a_refusal_quotes_no_secret() {
    let folder = Folder::new();
    fs::write(folder.file("bad.toml"), "label = { token = \"FAKE123\", ").unwrap();
    for arguments in ["--config bad.toml", "--label token:FAKE123", "token=FAKE123", "--ranks ghp_FAKE123"] {
        let mut sweep = collbench();
        discreet(2, sweep.args(["sweep", "--json"]).args(arguments.split(' ')).current_dir(folder.path()));
    }
}
