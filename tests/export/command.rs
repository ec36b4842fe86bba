//! `collbench export`, and a sweep whose receivers are absent. None of this needs a server.

use crate::peers::{Running, eventually, free_address, get};
use crate::sweep::{Folder, SMALL, collbench, expect};

const ONE_CELL: &str = "--sizes 4K --algorithms ring --protocols ll --channels 1";

#[test]
fn absent_receivers_cost_a_warning_and_show_no_password() {
    // A port that is bound but not listening refuses connections, and no other test can take it.
    let absent = tokio::net::TcpSocket::new_v4().unwrap();
    absent.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://me:hunter2@{}", absent.local_addr().unwrap());
    let (folder, receivers) = (Folder::new(), format!("--otlp {url} --push={url}"));
    let swept = expect(0, &mut folder.sweep(&format!("{SMALL} {receivers}")));
    let exported = expect(1, &mut folder.export(&receivers));
    for (stdout, stderr) in [swept, exported] {
        assert!(stderr.contains("spans were not delivered") && stderr.contains("not pushed"), "{stderr}");
        assert!(!(stdout + &stderr).contains("hunter2"));
    }
    assert_eq!(folder.table("results.csv").iter().filter(|row| row["status"] == "ok").count(), 16);
    for file in std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path()) {
        assert!(!String::from_utf8_lossy(&std::fs::read(&file).unwrap()).contains("hunter2"), "{file:?}");
    }
}

#[test]
fn a_busy_port_leaves_the_folder_free_and_a_run_does_not() {
    let (folder, busy) = (Folder::new(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let (_, message) =
        expect(2, &mut folder.sweep(&format!("{ONE_CELL} --listen {}", busy.local_addr().unwrap())));
    assert!(message.contains("--listen"), "{message}");
    expect(0, &mut folder.sweep(ONE_CELL));
    let rows = folder.table("results.csv");
    assert!(expect(2, &mut folder.sweep(ONE_CELL)).1.contains("already holds a run"));
    assert_eq!(folder.table("results.csv"), rows);
}

#[test]
fn a_finished_run_and_a_bare_results_file_are_served() {
    let folder = Folder::swept(ONE_CELL);
    let served = |run: &std::path::Path| {
        let address = free_address();
        let _export = Running::start(collbench().arg("export").arg(run).args(["--listen", &address]));
        eventually("the endpoint", || get(&address, "/metrics"))
    };
    assert_eq!(served(folder.path()), std::fs::read_to_string(folder.file("metrics.prom")).unwrap());
    let bare = served(&folder.file("results.csv"));
    let line = bare.lines().find(|line| line.starts_with("collbench_operation_seconds{")).unwrap();
    let seconds: f64 = line.rsplit(' ').next().unwrap().parse().unwrap();
    assert_eq!(seconds, folder.table("results.csv")[0]["time_us"].parse::<f64>().unwrap() / 1e6);
}

#[test]
fn perfetto_gets_the_steps_of_one_cell() {
    let folder = Folder::swept(SMALL);
    let (result, _) = expect(0, &mut folder.export("--perfetto trace.json --cell 3 --json"));
    let lines =
        folder.table("steps.csv").into_iter().filter(|line| line["cell"] == "3" && line["phase"] == "move");
    let kernel: usize = lines.map(|line| line["steps"].parse::<usize>().unwrap()).sum();
    let trace = std::fs::read_to_string(folder.file("trace.json")).unwrap();
    assert_eq!(trace.matches("\"kernel.step\"").count(), kernel);
    let result: serde_json::Value = serde_json::from_str(&result).unwrap();
    assert_eq!(result["perfetto"]["steps"], trace.matches(".step\"").count());
}

#[test]
fn bad_usage_exits_with_2_and_names_the_cause() {
    let folder = Folder::swept(&format!("{ONE_CELL} --trace off"));
    for (flags, cause) in [
        ("", "--perfetto"),
        ("--cell 0", "--perfetto"),
        ("--perfetto trace.json", "no traced operation"),
        ("--perfetto trace.json --cell 5", "--cell 5"),
        ("--otlp collector:4318", "--otlp"),
    ] {
        let (_, message) = expect(2, &mut folder.export(flags));
        assert!(message.contains(cause), "{flags}: {message}");
    }
    assert!(!folder.file("trace.json").exists());
    assert!(expect(2, &mut Folder::new().export("--perfetto trace.json")).1.contains("run.json"));
}
