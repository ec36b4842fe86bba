//! Warnings about what MSCCL's and RCCL's runtimes would do with a valid file.

use super::{ALL_PAIRS, corpus, file, header, report};
use crate::msccl::CheckReport;

fn warnings(text: &str) -> Vec<String> {
    let report = report(text);
    assert!(report.valid, "{report}");
    report.warnings.into_iter().map(|warning| warning.message).collect()
}

#[test]
fn the_shipped_file_draws_no_warning() {
    assert_eq!(warnings(ALL_PAIRS), [""; 0]);
}

#[test]
fn a_jam_is_given_its_size() {
    let text = file(&header("custom", 9, false), &["1 1 0: s i0 - 9, r - o0 9", "0 0 0: s i0 - 9, r - o0 9"]);
    let sizes =
        |text: &str| report(text).warnings.iter().map(|it| it.above_bytes.unwrap()).collect::<Vec<_>>();
    // Nine chunks fit two messages while each holds five, and eight messages while each holds two.
    assert_eq!(sizes(&text), [(2 << 20) / 5 * 9]);
    assert_eq!(sizes(&text.replace("Simple", "LL")), [(16 << 10) * 9, (8 << 10) * 9]);
    assert!(warnings(&text)[0].ends_with("include such calls"));
    assert!(
        warnings(&text.replace("inplace", "maxBytes=\"65536\" inplace"))[0].ends_with("keep such calls away")
    );
}

#[test]
fn limits_are_named_with_their_runtime() {
    let copies = |steps: usize| {
        file(&header("custom", 99, false), &[&format!("-1 -1 0: {}", vec!["cpy i0 o0 1"; steps].join(","))])
    };
    assert_eq!(warnings(&copies(64)), [""; 0]);
    assert_eq!(warnings(&copies(65)), ["gpu 0 tb 0: 65 steps is above RCCL's limit of 64"]);
    assert!(warnings(&copies(257))[0].ends_with("MSCCL's limit of 256 and RCCL's of 64"));
    assert!(warnings(&copies(1).replace("cnt=\"1\"", "cnt=\"72\""))[0].contains("72 chunks in a step"));
    assert!(
        warnings(&ALL_PAIRS.replace("nchannels=\"1\"", "nchannels=\"33\""))[0]
            .ends_with("MSCCL's limit of 32")
    );
}

#[test]
fn patterns_that_the_loaders_misread_are_named() {
    for (steps, words) in [
        ("nop - - 0, cpy i0 o0 1", "misnumber"),
        ("cpy i0 o0 1 !, nop - - 0 @0.0", "drop a nop"),
        ("cpy i0 o0 1 !, nop - - 0 @0.0, cpy i0 o1 1", "dependency of its own"),
        ("cpy i0 o0 2, re i2 o0 2, re i4 o0 1", "cnt differs"),
        ("cpy i010 o0 1", "octal"),
    ] {
        let found = warnings(&file(&header("custom", 16, false), &[&format!("-1 -1 0: {steps}")]));
        assert!(found.len() == 1 && found[0].contains(words), "{found:?}");
    }
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn corpus_files_jam_where_their_verdicts_say() {
    for (path, row) in corpus::verdicts("msccl") {
        let jam = CheckReport::all(&path).unwrap()[0].warnings.iter().find_map(|warning| warning.above_bytes);
        let depth = if row["protocol"] == "Simple" { 2 } else { 8 };
        assert_eq!(jam.is_some(), row["fifo_chunks"].parse::<u32>().unwrap() > depth, "{path:?}");
        if row["file"] == "tools-allgather-doubling-16n-simple.xml" {
            assert_eq!(jam, Some(8 << 20));
        }
    }
}
