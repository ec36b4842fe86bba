//! Every command on a folder of logs.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{collbench, faults, log};

fn corpus() -> PathBuf {
    Path::new(&std::env::var_os("COLLBENCH_CORPUS").expect("COLLBENCH_CORPUS is not set")).join("logs")
}

fn explained(dir: &Path, run: &str) -> Value {
    serde_json::from_str(&collbench(dir, &format!("explain {run} --json")).expect(0)).unwrap()
}

/// Writes a log for each pair of 7 nodes. `factor` multiplies its times.
fn write_pairs(folder: &Path, factor: impl Fn(u32, u32) -> f64) {
    fs::create_dir(folder).unwrap();
    for (a, b) in (0..7).flat_map(|high| (0..high).map(move |low| (low, high))) {
        let text = log("2.27.5", |bytes| (20.0 + bytes as f64 / 4e4) * factor(a, b));
        let text = text.replace("on one", &format!("on n{a}")).replace("on two", &format!("on n{b}"));
        fs::write(folder.join(format!("n{a}-n{b}.log")), text).unwrap();
    }
}

#[test]
fn a_folder_of_pairs_names_its_bad_node_and_its_slow_pairs() {
    assert_eq!(collbench(&faults(), "explain pairs-a --bad-hosts").expect(0), "alder4\n");
    let outcome = collbench(&faults(), "explain pairs-a --min-busbw 40");
    let slow = Vec::from_iter(outcome.stderr.lines().skip(1));
    assert!(slow.len() == 5 && slow.iter().all(|line| line.contains("alder4")), "{}", outcome.stderr);
    outcome.expect(1);
}

#[test]
fn every_command_takes_a_folder() {
    let dir = tempfile::tempdir().unwrap();
    write_pairs(&dir.path().join("old"), |_, _| 1.0);
    write_pairs(&dir.path().join("new"), |a, b| if (a, b) == (2, 5) { 2.0 } else { 1.0 });
    let run = |arguments: &str| collbench(dir.path(), arguments);
    run("compare old old --fail-above 10").expect(0);
    assert!(run("compare old new --fail-above 10").expect(1).contains("(n2, n5)"));
    assert_eq!(run("explain old --bad-hosts").expect(0), "\n");
    run("tune old").expect(0);
    run("export old --listen 127.0.0.1:0 --linger 10ms").expect(0);
    run("report old --out old/n0-n1.log").expect(2);
    run("report old --out old/report.html").expect(0);
    run("explain old --min-busbw 30").expect(0);
    fs::write(dir.path().join("old/n0-n1.log"), "").unwrap();
    let outcome = run("explain old --min-busbw 30");
    assert!(
        outcome.code == 1 && outcome.stderr.contains("  old/n0-n1.log: it is empty"),
        "{}",
        outcome.stderr
    );
}

#[test]
fn the_text_the_json_and_the_page_give_the_same_sets() {
    let dir = tempfile::tempdir().unwrap();
    write_pairs(&dir.path().join("logs"), |a, b| match (a, b) {
        (1, 4) => 4.0,
        _ if a % 2 != b % 2 => 2.0,
        _ => 1.0,
    });
    let document = explained(dir.path(), "logs");
    let [sets] = &document["suspects"].as_array().unwrap()[..] else { panic!("{}", document["suspects"]) };
    assert_eq!(
        json!([sets["kind"], sets["sets"]]),
        json!(["sets", [["n0", "n2", "n4", "n6"], ["n1", "n3", "n5"]]])
    );
    assert_eq!(document["slowest_pairs"][0]["hosts"], json!(["n1", "n4"]));

    let text = collbench(dir.path(), "explain logs").expect(0);
    collbench(dir.path(), "report logs").expect(0);
    let page = fs::read_to_string(dir.path().join("report.html")).unwrap();
    for part in [
        "2 sets of nodes, of 4 and 3",
        "50% of the median, only between the sets: in 12 of their 12 pairs",
        "set 1: n0, n2, n4, n6",
        "set 2: n1, n3, n5",
        "25% of the median, and 9.94 GB/s at best",
    ] {
        assert!(text.contains(part) && page.contains(part), "no `{part}` in\n{text}");
    }
    let matrix =
        r#""nodes":["n0","n2","n4","n6","n1","n3","n5"],"bad":[false,false,false,false,false,false,false]"#;
    assert!(page.contains(matrix) && !page.contains("sbatch --exclude"));
    assert_eq!(collbench(dir.path(), "explain logs --bad-hosts").expect(0), "\n");

    // A node that met only the other set may be bad, or may belong to its own.
    assert!(text.contains("no node is bad"), "{text}");
    for partner in [0, 2, 4] {
        fs::remove_file(dir.path().join(format!("logs/n{partner}-n6.log"))).unwrap();
    }
    let text = collbench(dir.path(), "explain logs").expect(0);
    assert!(
        text.starts_with("Not healthy: 2 sets") && text.contains("n6 under `--split pairs`: only in"),
        "{text}"
    );
}

#[test]
#[ignore = "needs COLLBENCH_CORPUS"]
fn real_healthy_nodes_are_cleared() {
    assert_eq!(collbench(&corpus(), "explain healthy-nodes --bad-hosts").expect(0), "\n");
    assert_eq!(explained(&corpus(), "healthy-nodes")["suspects"], json!([]));
}

#[test]
#[ignore = "needs COLLBENCH_CORPUS"]
fn real_pairs_form_two_sets_and_five_died() {
    let document = explained(&corpus(), "pairs-8gpu");
    let nodes = |numbers: &[u32]| Vec::from_iter(numbers.iter().map(|number| format!("cnode2-{number:03}")));
    let [sets] = &document["suspects"].as_array().unwrap()[..] else { panic!("{}", document["suspects"]) };
    let expected = [nodes(&[1, 2, 3, 4, 6, 9, 12, 16, 17]), nodes(&[5, 7, 8, 10, 11, 13, 14, 15])];
    assert_eq!(sets["sets"], json!(expected));
    let slowest = &document["slowest_pairs"][0];
    assert_eq!(slowest["hosts"], json!(nodes(&[3, 15])));
    assert!((slowest["busbw_gb_s"].as_f64().unwrap() - 12.7).abs() < 0.01);
    let mut dead = Vec::from_iter(document["faulty_cells"].as_array().unwrap().iter().map(|it| &it["hosts"]));
    dead.dedup();
    assert_eq!(json!(dead), json!([[2, 8], [3, 8], [5, 16], [7, 16], [8, 9]].map(|pair| nodes(&pair))));
    assert_eq!(collbench(&corpus(), "explain pairs-8gpu --bad-hosts").expect(1), "");
}

#[test]
#[ignore = "needs COLLBENCH_CORPUS"]
fn real_logs_of_every_release_read_and_other_machines_are_no_suspects() {
    for entry in corpus().join("versions").read_dir().unwrap() {
        let document = explained(&corpus(), entry.unwrap().path().to_str().unwrap());
        assert_eq!(document["not_judged"], json!([]));
    }
    assert_eq!(explained(&corpus(), "versions")["suspects"], json!([]));
}
