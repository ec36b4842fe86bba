//! Odd names, passwords, oversized files and occupied or full folders: a clear message, and nothing lost or leaked.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::{Outcome, collbench};

const BRIEF: &str = "sweep --backend cpu --ranks 2 --protocols ll --channels 1 --cell-time 0s";

fn assert_refused(outcome: Outcome, cause: &str) {
    assert!(
        outcome.code == 2 && outcome.stderr.contains(cause),
        "{}, no `{cause}`: {}",
        outcome.code,
        outcome.stderr
    );
}

/// Runs with a resource limit, as `ulimit` sets it.
fn limited(dir: &Path, resource: libc::__rlimit_resource_t, limit: u64, arguments: &str) -> Outcome {
    let mut command = Command::new(env!("CARGO_BIN_EXE_collbench"));
    let restrict = move || {
        // SAFETY: both calls only read their arguments. Without the signal, a write past the limit fails.
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            libc::setrlimit(resource, &libc::rlimit { rlim_cur: limit, rlim_max: limit });
        }
        Ok(())
    };
    // SAFETY: the closure neither allocates nor takes a lock.
    unsafe { command.pre_exec(restrict) };
    Outcome::of(command.current_dir(dir).args(arguments.split_whitespace()))
}

#[test]
fn what_is_past_a_limit_is_refused_in_little_memory() {
    let dir = tempfile::tempdir().unwrap();
    let header = "collective,ranks,bytes,time_us\n";
    for (command, text, cause) in [
        ("sweep --config", "#".repeat(2 << 20), "larger than 1 MiB"),
        ("sweep --config", format!("a = {}", "[".repeat(100_000)), "recursion"),
        ("sweep --config", format!("sizes = '{}'", "1..99999:+1,".repeat(50_000)), "more than 100000 values"),
        ("sweep --config", format!("{} = 1", "a".repeat(500_000)), "unknown key"),
        ("sweep --alltoallv-matrix", "1\n".repeat(2000), "more than 1024 ranks"),
        ("topo show --topology", "<system>".repeat(100), "nested more than 64 deep"),
        ("explain", header.to_owned() + &",".repeat(2 << 20), "line 2: the row is longer than 1 MiB"),
        ("explain", header.to_owned() + &"1\n".repeat(1_000_001), "more than 1000000 rows"),
    ] {
        fs::write(dir.path().join("input"), text).unwrap();
        let outcome = limited(dir.path(), libc::RLIMIT_DATA, 256 << 20, &format!("{command} input"));
        assert!(outcome.stderr.len() < 5000);
        assert_refused(outcome, cause);
    }
    fs::File::create(dir.path().join("input")).unwrap().set_len(1 << 30).unwrap();
    for (command, cause) in [
        ("msccl check input", "larger than 768 MiB"),
        ("tune input", "larger than 512 MiB"),
        ("sweep --backend cpu --sizes 4..400K:+8 --channels 1..64:+1 --dry-run", "more than 1000000 cells"),
        ("sweep --backend cpu --ranks 1024 --collectives alltoallv --sizes 1K..90M:+1K --dry-run", "blocks"),
        ("sweep --ranks 16385", "1 to 16384"),
        ("sweep --backend cpu --ranks 1025", "over the limit of 1024 for the native engine"),
    ] {
        assert_refused(limited(dir.path(), libc::RLIMIT_DATA, 1 << 30, command), cause);
    }
}

#[test]
fn resuming_takes_little_memory_whatever_the_files_have_grown_to() {
    let (dir, sweep) = (tempfile::tempdir().unwrap(), format!("{BRIEF} --sizes 1K --out run --resume"));
    let resume_with_huge = |name: &str| {
        let file = fs::File::options().append(true).create(true).open(dir.path().join("run").join(name));
        file.unwrap().set_len(1 << 30).unwrap();
        limited(dir.path(), libc::RLIMIT_DATA, 512 << 20, &sweep)
    };
    collbench(dir.path(), &sweep).expect(0);
    for name in ["steps.csv", "running"] {
        resume_with_huge(name).expect(0);
    }
    assert_refused(resume_with_huge("results.csv"), "larger than 512 MiB");
}

#[test]
fn a_disk_that_fills_up_keeps_the_finished_rows_for_resume() {
    let dir = tempfile::tempdir().unwrap();
    let sweep = format!("{BRIEF} --sizes 1K..16K:+1K --out run");
    let results = || fs::read_to_string(dir.path().join("run/results.csv")).unwrap();
    let stopped = limited(dir.path(), libc::RLIMIT_FSIZE, 12_000, &sweep);
    assert!(stopped.code == 1 && stopped.stderr.contains("--resume"), "{}", stopped.stderr);
    let kept = results();
    assert!((4..49).contains(&kept.lines().count()) && kept.ends_with('\n'));
    collbench(dir.path(), &format!("{sweep} --resume")).expect(0);
    assert!(results().starts_with(&kept) && results().lines().count() == 49);
}

#[test]
fn no_output_replaces_a_run_an_input_or_a_stranger() {
    let dir = tempfile::tempdir().unwrap();
    let export = "msccl export --collective allreduce --algorithm ring --ranks 2";
    collbench(dir.path(), &format!("{export} --out ring.xml")).expect(0);
    for name in ["first", "second"] {
        collbench(dir.path(), &format!("{BRIEF} --sizes 1K --out {name}")).expect(0);
    }
    fs::write(dir.path().join("report.html"), "mine").unwrap();
    fs::create_dir_all(dir.path().join("advised/tuned")).unwrap();
    let contents = || {
        ["first/results.csv", "ring.xml", "report.html"].map(|name| fs::read(dir.path().join(name)).unwrap())
    };
    let before = contents();
    for (command, cause) in [
        (format!("{BRIEF} --out first"), "already holds a run"),
        (format!("{BRIEF} --out ."), "would replace its report.html"),
        (format!("{BRIEF} --tune --out advised"), "its tuned/ would pass for a part of the run"),
        (format!("{BRIEF} --out ring.xml"), "cannot make the run folder"),
        (format!("{BRIEF} --out /proc"), "/proc/run.json"),
        (format!("{BRIEF} --out="), "--out: it is empty"),
        (format!("{export} --out first/results.csv"), "part of the run"),
        ("report second --out first/results.csv".into(), "part of the run"),
        ("export second --perfetto first/results.csv".into(), "part of the run"),
        ("msccl show ring.xml --out ./ring.xml".into(), "the file to draw"),
    ] {
        assert_refused(collbench(dir.path(), &command), cause);
    }
    assert!(contents() == before);
}

#[test]
fn names_stay_text_and_passwords_stay_out() {
    let dir = tempfile::tempdir().unwrap();
    let name = "=a\"<b>&'\n\x1b[2J$(id)";
    fs::create_dir(dir.path().join("files")).unwrap();
    let xml =
        collbench(dir.path(), "msccl export --collective allreduce --algorithm ring --ranks 2").expect(0);
    fs::write(dir.path().join(format!("files/{name}.xml")), xml).unwrap();
    let labels = "--label <b>=</script><b>\" --label board=https://me:hunter2@host/?key=hunter2#hunter2";
    let table = collbench(
        dir.path(),
        &format!("{BRIEF} --sizes 1K --algorithms none --msccl files {labels} --out run"),
    );
    assert!(table.expect(0).contains("msccl:=a\"<b>&'__[2J$(id)"));

    let file = |name: &str| fs::read_to_string(dir.path().join("run").join(name)).unwrap();
    assert_eq!(file("results.csv").lines().count(), 2);
    assert!(file("results.csv").contains(",\"msccl:=a\"\"<b>"));
    assert!(file("metrics.prom").contains("algorithm=\"msccl:=a\\\"<b>"));
    assert!(!file("report.html").contains("\"<b>&") && !file("report.html").contains("</script><b>"));
    assert!(["run.json", "metrics.prom", "report.html"].iter().all(|name| !file(name).contains("hunter2")));

    let mut show = Command::new(env!("CARGO_BIN_EXE_collbench"));
    let svg =
        Outcome::of(show.args(["msccl", "show", &format!("files/{name}.xml")]).current_dir(&dir)).expect(0);
    assert!(svg.contains("&lt;b&gt;") && !svg.contains("<b>"));
    assert!(!collbench(dir.path(), "msccl check files").expect(0).contains('\x1b'));
    for mistake in [
        "sweep http://me:hunter2@host",
        "sweep --timeout http://me:hunter2@host",
        "tune http://host/?hunter2",
    ] {
        let outcome = collbench(dir.path(), mistake);
        assert!(!outcome.stderr.contains("hunter2"), "{}", outcome.stderr);
        assert_refused(outcome, "***");
    }
}

#[test]
fn every_command_says_that_one_rank_measures_no_communication() {
    let dir = tempfile::tempdir().unwrap();
    let sweep = "sweep --backend cpu --ranks 1 --sizes 1K --channels 1 --cell-time 0s --out run";
    let groups = format!("{BRIEF} --sizes 1K --algorithms ring --split none,div:1 --out groups");
    let perf = "perf allreduce --backend cpu -b 8 -e 8";
    for command in [sweep, perf, "tune run", "explain run", "compare run run", &groups, "explain groups"] {
        let outcome = collbench(dir.path(), command);
        assert!(outcome.stderr.contains("measures no communication"), "{command}: {}", outcome.stderr);
        outcome.expect(0);
    }
}

#[test]
fn with_json_an_error_is_one_document_too() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("file"), "").unwrap();
    for (command, code, kind) in [
        ("sweep --ranks 0", 2, "invalid"),
        ("sweep --rnaks 2", 2, "invalid"),
        ("perf allreduce --backend cpu -R 1", 5, "unsupported"),
        ("perf allreduce --nonsense", 6, "invalid"),
        ("tune absent", 2, "invalid"),
        ("compare absent", 2, "invalid"),
        ("report absent", 2, "invalid"),
        ("explain absent", 2, "invalid"),
        ("export absent", 2, "invalid"),
        ("msccl show absent", 2, "invalid"),
        ("topo show --topology absent", 2, "invalid"),
        ("doctor --rank 0", 2, "invalid"),
        ("examples --out file", 2, "invalid"),
        ("man --out file", 2, "invalid"),
        ("completions nonsense", 2, "invalid"),
        ("nonsense", 2, "invalid"),
    ] {
        let plain = collbench(dir.path(), command);
        assert_eq!((plain.code, plain.stdout.as_str()), (code, ""), "{command}");
        for command in [format!("{command} --json"), format!("--json {command}")] {
            let outcome = collbench(dir.path(), &command);
            let message = outcome.stderr.strip_prefix("error: ").unwrap().trim_end().to_owned();
            assert_eq!(message.lines().next(), plain.stderr["error: ".len()..].lines().next());
            assert_eq!(
                outcome.expect(code).parse::<Value>().unwrap(),
                json!({"error": message, "kind": kind})
            );
        }
    }
}

#[test]
fn with_json_an_error_after_the_result_adds_no_document() {
    let dir = tempfile::tempdir().unwrap();
    let sweep = format!("{BRIEF} --sizes 1K..16K:+1K --out run --json");
    let stopped = limited(dir.path(), libc::RLIMIT_FSIZE, 12_000, &sweep);
    assert!(stopped.stderr.contains("error: "), "{}", stopped.stderr);
    let document: Value = stopped.expect(1).parse().unwrap();
    assert_eq!((document.get("error"), &document["best"][0]["bytes"]), (None, &json!(1024)));
}

#[test]
fn with_json_only_the_first_process_of_a_job_prints_the_error() {
    let documents = |arguments: &str, rank: u32| {
        let mut process = Command::new(env!("CARGO_BIN_EXE_collbench"));
        process.args(arguments.split(' ')).env("WORLD_SIZE", "2").env("RANK", rank.to_string());
        serde_json::Deserializer::from_str(&Outcome::of(&mut process).expect(2)).into_iter::<Value>().count()
    };
    for (arguments, printed) in [
        // They have no address to meet at.
        ("sweep --json --backend cpu", [1, 0]),
        ("--json doctor --nonsense", [1, 0]),
        ("sweep --json --nonsense --world 1", [1, 1]),
        ("sweep --json --nonsense --world=4 --rank 3", [0, 0]),
        ("explain --json absent", [1, 1]),
    ] {
        assert_eq!([0, 1].map(|rank| documents(arguments, rank)), printed, "{arguments}");
    }
}
