//! Bad flags, configurations and files: exit code 2, a message with the place and the cause, and no folder.

use crate::{Sweep, sweep, sweep_with};

fn assert_refused(sweep: &Sweep, message: &str) {
    assert!(
        sweep.code == 2 && sweep.stderr.contains(message),
        "exit code {}, and no `{message}` in: {}",
        sweep.code,
        sweep.stderr
    );
    assert!(!sweep.folder().exists() && sweep.stdout.is_empty());
}

#[test]
fn bad_flags_are_refused() {
    for (flags, message) in [
        ("--dtypes flaot", "--dtypes: unknown data type `flaot`. Did you mean `float`?"),
        ("--sizes 4K..1K", "--sizes: the range `4K..1K` runs backwards"),
        ("--sizes 1K..4K:x1", "never grows"),
        ("--sizes 900G", "the largest size needs"),
        ("--sizes 900G --overlap gemm:8x8x8", "the largest size, with --overlap gemm:8x8x8, needs"),
        ("--channels 112", "--channels: 112 channels are outside the limits of 1 to 64"),
        ("--threads 100", "--threads: 100 threads are not whole warps"),
        ("--ranks 0", "--ranks: 0 is outside the limits"),
        ("--ranks 2 --virtual-nodes 3", "--virtual-nodes: 2 ranks cannot fill 3 nodes"),
        ("--ranks 2 --roots 2", "--roots: 2 is outside 0 to 1"),
        ("--timeout soon", "--timeout: `soon` is not a time"),
        ("--label team", "--label: `team` is not KEY=VALUE"),
        ("--require cuda", "--require cuda: "),
        ("--engine auto,nccl", "--engine: auto cannot be listed with an engine"),
        ("--algorithms none", "the plan has no cells"),
        ("--msccl missing.xml", "missing.xml: No such file"),
        ("--listen nowhere", "--listen"),
        ("--colectives allreduce", "--collectives"),
    ] {
        assert_refused(&sweep(&format!("--backend cpu {flags}")), message);
    }
    assert_refused(
        &sweep_with("--backend cpu", &[("NCCL_BUFFSIZE", "big")]),
        "NCCL_BUFFSIZE: `big` is not a number",
    );
}

#[test]
fn bad_files_are_refused_by_line() {
    let scratch = tempfile::tempdir().unwrap();
    let example = std::fs::read_to_string("configs/allreduce-allpairs-4n.xml").unwrap();
    let first_step = example.lines().position(|line| line.contains("<step ")).unwrap() + 1;
    for (flag, name, text, message) in [
        (
            "--config",
            "key.toml",
            "ranks = 2\nchanels = 4\n",
            "key.toml:2: unknown key `chanels`. Did you mean `channels`?",
        ),
        (
            "--config",
            "value.toml",
            "\n\nprotocols = ['ll', 'fast']",
            "value.toml:3: protocols: unknown protocol `fast`",
        ),
        ("--config", "syntax.toml", "ranks = 2\nsizes = 1K\n", "syntax.toml:2: "),
        ("--config", "bare.toml", "sizes = 1K..4K", "names need quotes"),
        ("--config", "pasted.toml", "sizes\u{a0}= '1K'", "a special space"),
        ("--config", "section.toml", "[sweep]\nranks = 2", "no [section]"),
        ("--config", "joining.toml", "rank = 1", "only on the command line"),
        (
            "--msccl",
            "count.xml",
            &example.replacen(" cnt=", " count=", 1),
            &format!("count.xml:{first_step}"),
        ),
    ] {
        let path = scratch.path().join(name);
        std::fs::write(&path, text).unwrap();
        assert_refused(&sweep(&format!("--backend cpu {flag} {}", path.display())), message);
    }
}

#[test]
fn a_sweep_in_which_nothing_can_run_says_why() {
    let sweep = sweep("--backend cpu --collectives broadcast --algorithms tree --sizes 1K");
    assert!(sweep.rows(2).iter().all(|row| row["status"] == "skipped"));
    assert!(sweep.stderr.contains("no cell could run: tree has no broadcast"), "{}", sweep.stderr);
}
