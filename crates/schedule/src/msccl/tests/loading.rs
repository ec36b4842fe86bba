//! Files as people save them, folders, configurations, roots, and the rule that selects a file.

use std::fs;

use collbench_core::collective::{Collective, Placement, Protocol, ReduceOp};

use super::schedules::assert_schedules_hold;
use super::{ALL_PAIRS, file, header, load, report};
use crate::msccl::{CheckReport, MscclFile};

#[test]
fn every_way_of_saving_reads_the_same() {
    let utf16 =
        |bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{ALL_PAIRS}").encode_utf16().flat_map(bytes).collect();
    let edits = [
        ("<!--", "\u{feff}<?xml version=\"1.0\"?>\n<!DOCTYPE algo>\n<!--"),
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("  ", "\t"),
        ("\"", "'"),
        ("=\"", " =\n\" "),
        ("/>", " redop=\"nop\"><note><step/></note></step>"),
        ("<tb id=\"0\"", "<copy i_off=\"0\" o_off=\"0\"/><!-- <tb> --><tb id=\"&#48;\""),
        ("recv=\"-1\" chan=\"0\"", "chan=\"0\" recv=\"-1\""),
    ];
    let edited = edits.iter().map(|(old, new)| ALL_PAIRS.replace(old, new).into_bytes());
    let latin1 = [b"<!-- caf\xe9 -->", ALL_PAIRS.as_bytes()].concat();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved.xml");
    for (bytes, number) in edited.chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), latin1]).zip(0..) {
        fs::write(&path, bytes).unwrap();
        let report = CheckReport::all(&path).unwrap().remove(0);
        assert_eq!(report.summary.map(|it| it.steps), Some(72), "{number}: {:?}", report.faults);
    }
}

#[test]
fn another_letter_case_reads_the_same_with_a_warning() {
    for text in [ALL_PAIRS.to_uppercase(), ALL_PAIRS.to_lowercase()] {
        let report = report(&text);
        assert_eq!(report.summary.map(|it| (it.steps, it.protocol)), Some((72, Protocol::Ll)));
        assert!(report.warnings.iter().any(|warning| warning.message.contains("letter case")));
    }
}

#[test]
fn lines_are_counted_under_every_line_ending() {
    let broken = ALL_PAIRS.replacen("cnt=\"0\"", "cnt=\"x\"", 1);
    for ending in ["\n", "\r\n", "\r"] {
        assert_eq!(report(&broken.replace('\n', ending)).faults[0].site.line, 8);
    }
}

#[test]
fn roots_are_inferred_and_absent_buffers_are_left_alone() {
    // Ranks other than the root keep things in a buffer that a caller need not give them.
    for (collective, chunks, gpus) in [
        ("broadcast", 1, ["2 1 0: r - o0 1, s o0 - 1", "0 -1 0: s i0 - 1, cpy i0 o0 1", "-1 0 0: r - o0 1"]),
        ("reduce", 1, ["1 2 0: rrc i0 o0 1, s o0 - 1", "-1 0 0: rrc i0 o0 1", "0 -1 0: s i0 - 1"]),
        (
            "gather",
            3,
            [
                "1 2 0: r - o2 1, s i0 - 1, s o2 - 1",
                "-1 0 0: r - o0 1, r - o2 1, cpy i0 o1 1",
                "0 -1 0: s i0 - 1",
            ],
        ),
        (
            "scatter",
            3,
            ["2 1 0: r - o0 1, rcs - s0 1", "0 -1 0: s i0 - 1, s i2 - 1, cpy i1 o0 1", "-1 0 0: r - o0 1"],
        ),
    ] {
        let file = load(&file(&(header(collective, chunks, true) + r#" outofplace="1""#), &gpus));
        assert_eq!(file.root(), Some(1), "{collective}");
        assert_schedules_hold(&file);
    }
}

#[test]
fn a_file_without_a_stated_result_gives_its_own() {
    for name in ["custom", "send", "recv", "alltoallv"] {
        let file = load(&file(
            &header(name, 3, false),
            &["1 -1 0: s i0 - 1, s i2 - 1", "-1 0 0: rrc i1 o0 1, r - o1 1"],
        ));
        assert_eq!((file.collective(), file.supports_scaling()), (Collective::Custom, false));
        assert_eq!(file.symbolic_output(0, Placement::Out, 32, 4), []);
        // Eight elements are three chunks of two, and a remainder whose third chunk is padding.
        let expected =
            [(0..8, vec![(0, 0), (1, 8)]), (8..16, vec![(0, 16)]), (24..28, vec![(0, 24), (1, 28)])];
        assert_eq!(file.symbolic_output(1, Placement::Out, 32, 4), expected);
    }
}

fn selects(file: &MscclFile, bytes: u64) -> bool {
    file.selects(Collective::AllReduce, 4, Placement::In, 0, bytes, 4, Some(ReduceOp::Sum))
}

#[test]
fn each_dialect_has_its_own_upper_bound() {
    let with = |attributes: &str| {
        load(&ALL_PAIRS.replace(r#" outofplace="1" minBytes="0" maxBytes="0""#, attributes))
    };
    let sizes = [16, 32, 64, 80, (1 << 27) - 16, 1 << 27];
    for (attributes, expected) in [
        (r#" outofplace="0" minBytes="32" maxBytes="64""#, [0, 1, 1, 0, 0, 0]),
        (r#" outofplace="0" minBytes="32" maxBytes="0""#, [0, 1, 1, 1, 1, 1]),
        (r#" minBytes="32" maxBytes="64""#, [0, 1, 0, 0, 0, 0]),
        (r#" maxBytes="0""#, [0; 6]),
        ("", [1, 1, 1, 1, 1, 0]),
    ] {
        let file = with(attributes);
        assert_eq!(sizes.map(|bytes| u8::from(selects(&file, bytes))), expected, "{attributes}");
    }
}

#[test]
fn selection_needs_whole_chunks_and_a_plain_operation() {
    let file = load(ALL_PAIRS);
    assert!(selects(&file, 16) && !selects(&file, 20));
    assert!(!file.selects(Collective::AllReduce, 4, Placement::In, 0, 16, 4, Some(ReduceOp::Avg)));
    assert!(!file.selects(Collective::AllReduce, 8, Placement::In, 0, 32, 4, Some(ReduceOp::Sum)));
    assert!(file.caveats(Protocol::Ll, 16, 4).is_empty());
    assert_eq!(file.caveats(Protocol::Simple, 20, 4).len(), 2);
}

#[test]
fn a_configuration_overrides_bounds_and_protocol() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("config.xml");
    fs::write(folder.path().join("pairs.xml"), ALL_PAIRS).unwrap();
    let with = |loads: &str| {
        fs::write(&config, format!("<msccl_algos>\n{loads}</msccl_algos>")).unwrap();
        MscclFile::load_all(&config)
    };
    let files = with(
        r#"<load path="pairs.xml" maxbytes="64"/><load path="pairs.xml" minbytes="64" proto="Simple"/>"#,
    )
    .unwrap();
    let seen = files.iter().map(|file| (file.name(), file.protocol(), selects(file, 48), selects(file, 64)));
    assert_eq!(
        seen.collect::<Vec<_>>(),
        [("pairs", Protocol::Ll, true, false), ("pairs#2", Protocol::Simple, false, true)]
    );
    assert_eq!(MscclFile::load_all(folder.path()).unwrap().len(), 1);
    for (load, cause) in [
        (r#"<load path="absent.xml"/>"#, "absent.xml"),
        (r#"<load path="pairs.xml" proto="LL64"/>"#, "LL64"),
        (r#"<load path="pairs.xml" maxbytes="1M"/>"#, "1M"),
        ("<load/>", "`path`"),
    ] {
        let message = with(load).unwrap_err().to_string();
        assert!(message.contains("config.xml:2") && message.contains(cause), "{message}");
    }
}

#[test]
fn a_folder_is_refused_for_any_faulty_file() {
    let folder = tempfile::tempdir().unwrap();
    assert!(MscclFile::load_all(folder.path()).unwrap_err().to_string().contains("no MSCCL algorithm"));
    fs::write(folder.path().join("good.xml"), ALL_PAIRS).unwrap();
    fs::write(folder.path().join("bad.XML"), ALL_PAIRS.replacen("send=\"1\"", "send=\"7\"", 1)).unwrap();
    let message = MscclFile::load_all(folder.path()).unwrap_err().to_string();
    assert!(message.contains("bad.XML:14: bad-peer: gpu 0 tb 1"), "{message}");
}
