//! Jobs that lose process 0's node, and are resumed without it.

use std::path::PathBuf;

use libc::{SIGCONT, SIGKILL, SIGSTOP};

use crate::process::{Ended, Process};
use crate::stand_in::stand_in_nccl;
use crate::{Row, Site, all_succeed, binary, command, run};

const SWEEP: &str = "--backend cpu --sizes 4096..4400:+16 --algorithms ring --protocols simple --channels 1 --cell-time 1ms \
                     --timeout 9s --resume";
const TURNS: usize = 20;

/// Starts a process for each letter, which names its node. `folder` gives that node's `--out`.
fn start(nodes: &str, flags: &str, folder: impl Fn(char) -> PathBuf) -> Vec<Process> {
    let meeting = Site::new();
    let start = |(process, node)| {
        let (out, joining) = (folder(node), meeting.joining(process, nodes.len()));
        let line = format!(
            "env NCCL_HOSTID={node} {} sweep --out {} {SWEEP} {flags} {joining}",
            binary(),
            out.display()
        );
        Process::start(command(&line))
    };
    nodes.chars().enumerate().map(start).collect()
}

fn finish(processes: Vec<Process>) -> Vec<Ended> {
    processes.into_iter().map(Process::wait).collect()
}

/// Signals process 0 once the site has some rows, and gives it back when the others have ended.
fn strike(site: &Site, mut processes: Vec<Process>, signal: i32) -> (Process, Vec<Ended>) {
    site.wait_for_rows(6);
    let struck = processes.remove(0);
    struck.signal(signal);
    let ended = finish(processes);
    ended.iter().for_each(|ended| ended.assert(1, "error: lost rank"));
    (struck, ended)
}

/// The groups of node 0 fail in its name, and all others are measured.
#[track_caller]
fn assert_only_node_0_is_lacking(rows: &[Row]) {
    for row in rows {
        let own = row["hosts"].split(' ').find(|name| name.ends_with("/0"));
        let expected = own.map_or(("ok", ""), |name| ("failed", name));
        assert_eq!((row["status"].as_str(), row["lost_hosts"].as_str()), expected, "{row:?}");
    }
}

#[test]
fn a_split_goes_on_without_the_node_and_is_completed_when_it_is_back() {
    let (site, flags) = (Site::new(), "--split node,pairs,rail");
    let job = |nodes| start(nodes, flags, |_| site.out());
    strike(&site, job("abcd"), SIGKILL);
    let mut kept = site.rows();
    kept.truncate(kept.len() / 4 * 4);

    let ended = finish(job("dbc"));
    ended[0].assert(1, "/0, so what is left is measured among the run's other nodes");
    let rows = site.rows();
    assert!(rows.starts_with(&kept) && rows.len() == (4 + 6 + 1) * TURNS);
    assert_only_node_0_is_lacking(&rows[kept.len()..]);
    for row in &rows[10 * TURNS..] {
        assert_eq!([&row["split"], &row["ranks"], &row["nodes"]], ["rail", "3", "3"]);
        assert!(row["note"].starts_with("measured without ") && row["note"].ends_with("/0"), "{row:?}");
    }
    // Steps keep the numbers that their ranks had when the run began.
    for step in site.table("steps.csv") {
        let row = &rows[step["cell"].parse::<usize>().unwrap()];
        assert!(
            row["hosts"].split(' ').any(|name| name.ends_with(&format!("/{}", step["rank"]))),
            "{step:?}"
        );
    }
    let explained = run(&format!("{} explain {} --json", binary(), site.out().display())).stdout;
    let first = &serde_json::from_str::<serde_json::Value>(&explained).unwrap()["suspects"][0];
    assert_eq!((&first["rank"], first["kind"].as_str()), (&0.into(), Some("node")), "{first}");
    assert!(!site.out().join("backup-of-rows").exists());

    all_succeed(&finish(job("abcd")));
    assert!(rows.iter().zip(site.rows()).all(|(old, new)| *old == new || old["status"] == "failed"));
    assert_eq!(site.distinct("status"), ["ok"]);
}

#[test]
fn without_a_shared_file_system_the_rows_come_from_another_node() {
    let disks = [(); 3].map(|()| Site::new());
    let disk = |node: char| &disks[node as usize - 'a' as usize];
    let flags = format!("--engine nccl --nccl-lib {} --ranks 2", stand_in_nccl(23207));
    let job = |nodes| start(nodes, &flags, |node| disk(node).out());
    let (struck, ended) = strike(disk('a'), job("abc"), SIGKILL);
    ended[0].assert(1, "the rows so far are also in ");
    struck.wait();
    let written = disk('a').rows();
    std::fs::remove_dir_all(disk('a').out()).unwrap();

    let ended = finish(job("cb"));
    all_succeed(&ended);
    ended[0].assert(0, "come from the backup on ");
    for shape in ["; 6 ranks on 3 nodes\n", "; 4 ranks on 2 nodes\n"] {
        assert!(ended[0].stdout.contains(shape), "{}", ended[0].stdout);
    }
    let rows = disk('c').rows();
    let kept = rows.iter().take_while(|row| row["ranks"] == "6").count();
    assert!(kept + 1 >= written.len() && rows[..kept] == written[..kept], "{kept} of {}", written.len());
    assert!(
        rows.len() == TURNS && rows[kept..].iter().all(|row| row["ranks"] == "4" && row["status"] == "ok")
    );
    assert!(!disk('b').out().exists());
}

#[test]
fn a_frozen_process_0_loses_the_run_and_spoils_nothing_when_it_wakes() {
    let site = Site::new();
    let job = |nodes, flags| start(nodes, flags, |_| site.out());
    let (frozen, _) = strike(&site, job("abcd", "--split pairs"), SIGSTOP);
    let mut kept = site.rows();
    kept.truncate(kept.len() / 2 * 2);
    finish(job("bcd", "--split node"))[0].assert(2, "--split is `node`, but was `pairs`");
    finish(job("bcx", "--split pairs"))[0].assert(2, "another sweep is writing it");
    finish(job("bcd", "--split pairs"))[0].assert(1, "another sweep still had the run open");
    let rows = site.rows();
    assert!(rows.starts_with(&kept) && rows.len() == 6 * TURNS);
    assert_only_node_0_is_lacking(&rows[kept.len()..]);

    let files = || {
        ["results.csv", "steps.csv", "events.bin", "run.json", "metrics.prom"]
            .map(|name| std::fs::read(site.out().join(name)).unwrap())
    };
    let before = files();
    frozen.signal(SIGCONT);
    frozen.wait().assert(1, "another sweep has taken the run over");
    assert!(files() == before);
}
