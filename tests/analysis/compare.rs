//! The gate's exit codes and output.

use serde_json::Value;

use super::{collbench, two_logs};

#[test]
fn a_regression_between_logs_fails_the_gate() {
    let dir = two_logs();
    let compare = |arguments: &str| collbench(dir.path(), &format!("compare {arguments}"));
    let text = compare("old.log new.log --fail-above 10").expect(1);
    for part in ["allreduce  1 MiB to 4 MiB  6 cells  +25.0%", "2.27.5 -> 2.30.7", "FAILED: 6 cells slower"] {
        assert!(text.contains(part), "{text}");
    }
    assert!(compare("old.log new.log").expect(0).contains("Slower"));
    assert!(compare("old.log new.log --fail-above 30%").expect(0).contains("Passed"));
    assert!(compare("new.log old.log --fail-above 10").expect(0).contains("Faster"));

    let json: Value =
        serde_json::from_str(&compare("old.log new.log --json --fail-above 10").expect(1)).unwrap();
    assert_eq!((&json["shared_cells"], &json["slower"][0]["max_bytes"]), (&36.into(), &(4 << 20).into()));
}

#[test]
fn of_one_files_two_versions_the_higher_is_judged() {
    let dir = two_logs();
    let both = ["old.log", "new.log"].map(|name| std::fs::read_to_string(dir.path().join(name)).unwrap());
    for text in [both.concat(), format!("{}{}", both[1], both[0])] {
        std::fs::write(dir.path().join("both.log"), text).unwrap();
        let text = collbench(dir.path(), "compare both.log --fail-above 10").expect(1);
        assert!(text.contains("Second: both.log, NCCL 2.30.7"), "{text}");
    }
    collbench(dir.path(), "compare both.log --versions 2.30.7,2.27.5 --fail-above 10").expect(0);
}

#[test]
fn mistakes_exit_with_2() {
    let dir = two_logs();
    std::fs::create_dir(dir.path().join("empty")).unwrap();
    for (arguments, cause) in [
        ("old.log", "name a second run"),
        ("old.log absent.log", "absent.log: No such file"),
        ("old.log empty", "not a run folder"),
        ("old.log new.log --fail-above ten", "not a percentage"),
    ] {
        let outcome = collbench(dir.path(), &format!("compare {arguments}"));
        assert!(outcome.code == 2 && outcome.stderr.contains(cause), "{}", outcome.stderr);
    }
}
