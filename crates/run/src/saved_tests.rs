//! `results.csv` as spreadsheets and editors save it.

use collbench_core::Result;

use super::samples::{manifest, measured};
use super::{RESULTS_FILE, Run, RunWriter};

const PLAIN: &str = "collective,algorithm,channels,ranks,bytes,time_us,shared_gpu\n\
                     allreduce,collnet-direct,auto,8,1048576,1234.5,1\n\
                     allreduce,msccl:Mine,4,8,1024,11.704,0\n";

pub fn open_as(name: &str, contents: impl AsRef<[u8]>) -> Result<Run> {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join(name), contents).unwrap();
    Run::open(&dir.path().join(name))
}

pub fn utf16(text: &str) -> Vec<u8> {
    [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect()
}

/// NaN bounds never compare equal, but their spellings do.
fn rows(contents: impl AsRef<[u8]>) -> String {
    format!("{:?}", open_as("saved.csv", contents).unwrap().rows)
}

#[test]
fn every_way_of_saving_gives_the_same_rows() {
    let run = open_as("plain.csv", PLAIN).unwrap();
    let figures = run.rows.iter().map(|row| (row.cell.bytes, row.cell.count, row.timing.unwrap().median_us));
    assert_eq!(Vec::from_iter(figures), [(1 << 20, 1 << 18, 1234.5), (1024, 256, 11.704)]);
    assert_eq!(run.rows[0].timing.unwrap().interval_us(), None);
    assert!(run.warnings[0].contains("engine is native, backend is cuda, nodes is 1"), "{:?}", run.warnings);

    let german = "sep=;\nMy sweep, monday;;\n\n Time_us ;Bytes;RANKS;Collective;Algorithm;Channels;Shared GPU\n\
                  1.234,50;1.048.576;8;AllReduce;CollNet_Direct;AUTO;TRUE\n;;;;;;\n\
                  11,704;1,024E+03;8,0;ALL_REDUCE;MSCCL:Mine;4\n";
    let (header, lines) = PLAIN.split_once('\n').unwrap();
    for text in [
        german.to_owned(),
        format!("\u{feff}{}", PLAIN.replace('\n', "\r\n")),
        PLAIN.replace('\n', "\r"),
        PLAIN.replace(',', "\t"),
        PLAIN.replace("gpu", "gpu,root").replace(",1\n", ",1.0,-1.0\n").replace(",0\n", ",0,−1\n"),
        PLAIN.replace(',', " , "),
        PLAIN.replace("1048576,1234.5", "\"1,048,576\",\"1,234.5\""),
        format!("{header}\n{}", lines.replacen('\n', &format!("\n{header}\n"), 1)),
    ] {
        assert_eq!(rows(&text), rows(PLAIN), "{text}");
        assert_eq!(rows(utf16(&text)), rows(PLAIN), "{text}");
    }
}

#[test]
fn what_could_be_misread_is_refused() {
    let semicolons = |rows| format!("title\ncollective;ranks;bytes;time_us\n{rows}");
    for (text, cause) in [
        (semicolons("allreduce;8;64;1.500\n"), "line 3, column `time_us`: `1.500` may have a decimal mark"),
        (semicolons("allreduce;8;64;1,5\nallreduce;8;64;2.5\n"), "line 4: `2.5` and `1,5` differ"),
        (semicolons("allreduce;8;1,07E+09;1,5\n"), "column `bytes`: `1,07E+09`"),
        (PLAIN.replace("channels", "Bytes"), "two columns `bytes`"),
        (PLAIN.replace("time_us", "time"), "no column `time_us`"),
        ("name,age\nAda,36\n".into(), "neither a table with the columns"),
    ] {
        let message = open_as("saved.csv", &text).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_last_line_is_left_out_only_if_a_cut_may_have_changed_it() {
    let start = "collective,ranks,bytes,time_us\nallreduce,8,64,12.5\nallreduce,8,";
    let by_host = "collective,ranks,bytes,time_us,hosts\nallreduce,8,64,12.5,gpu09\nallreduce,8,64,12.5,";
    let by_size = "collective,ranks,time_us,bytes\nallreduce,8,12.5,64\nallreduce,8,";
    for (text, rows) in [
        (format!("{start}128,91"), 1),
        (format!("{start}128,9123."), 1),
        (format!("{start}128,"), 1),
        (format!("{start}12"), 1),
        (format!("{by_size}13.5,12"), 1),
        (format!("{by_host}gpu1"), 1),
        (format!("{by_host}gpu10"), 2),
        (format!("{start}128,9123.4"), 2),
        (PLAIN.trim_end().to_owned(), 2),
    ] {
        let run = open_as("saved.csv", &text).unwrap();
        assert_eq!((run.rows.len(), run.missing.len()), (rows, 2 - rows), "{text}");
        assert!(
            run.warnings.concat().contains("line 3: the last line has no line end and may be cut"),
            "{text}"
        );
    }
}

#[test]
fn a_folder_names_the_cells_that_its_sweep_never_reached() {
    let missing = |name: &str| Run::open(format!("../../tests/data/{name}").as_ref()).unwrap().missing;
    assert_eq!(
        missing("faults/interrupted-run"),
        [
            "../../tests/data/faults/interrupted-run: only 4 of 10 planned cells ran, and none of --split pairs"
        ]
    );
    assert!(missing("format-1").is_empty() && missing("format-1-groups").is_empty());
}

#[test]
fn joined_tables_keep_their_hosts_apart() {
    let text = "collective,ranks,hosts,bytes,time_us\nallreduce,8,a,64,1.5\nallreduce,8,b,64,2.5\nallreduce,8,a,64,1.5\n";
    let rows = open_as("joined.csv", text).unwrap().rows;
    let groups = rows.iter().map(|row| format!("{} {}", row.cell.split, row.cell.group));
    assert_eq!(Vec::from_iter(groups), ["node 0", "node 1", "node 0"]);
}

#[test]
fn a_note_stays_text_in_a_spreadsheet() {
    let dir = tempfile::tempdir().unwrap();
    let mut candidates = [measured(0, vec![])];
    candidates[0].row.note = "=1+1.xml is not for this size".into();
    RunWriter::create(dir.path(), manifest(1)).unwrap().record(&mut candidates).unwrap();
    assert!(std::fs::read_to_string(dir.path().join(RESULTS_FILE)).unwrap().contains(",'=1+1.xml"));
    assert_eq!(Run::open(dir.path()).unwrap().rows[0].note, candidates[0].row.note);
}

#[test]
fn a_table_of_steps_may_go_through_a_spreadsheet_too() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let totals = |contents: &[u8]| {
        let mut totals = Vec::new();
        std::fs::write(&file, contents).unwrap();
        super::steps::read(file.path(), |total| totals.push((total.cell, total.phase, total.total_ns)))
            .map(|()| totals)
    };
    let plain = include_str!("../../../tests/data/format-1/steps.csv");
    let expected = totals(plain.as_bytes()).unwrap();
    assert_eq!(expected.len(), plain.lines().count() - 1);
    let titled = format!("Steps\r\n{}", plain.replace(',', ";"));
    for saved in
        [titled.into(), plain.to_uppercase().into(), plain.replace('\n', "\n \n").into(), utf16(plain)]
    {
        assert_eq!(totals(&saved).as_ref(), Ok(&expected));
    }
    let cut = totals(format!("{plain}9,0,0,kernel,move").as_bytes());
    assert!(cut.unwrap_err().to_string().contains("it has 5 fields"));
}
