//! Repairing either refuses and changes nothing, or only shortens files.

use std::fs;

use super::*;

const NAMES: [&str; 4] = [RESULTS_FILE, STEPS_FILE, CLOCKS_FILE, EVENTS_FILE];
const GROUP_ENDS: [u32; 3] = [1, 3, 4];
const STEPS: &[u8] = b"cell,rank\n0,0\n0,1\n1,0\n2,0\n3,";
const CLOCKS: &[u8] = b"cell,rank\n0,1\n1,1\n";
const EVENTS: &[u8] = include_bytes!("../../../../tests/data/format-1/events.bin");

/// A header and whole rows. Each has a note of two lines.
fn results(rows: u32) -> Vec<u8> {
    let mut text = Vec::new();
    results::write_header(&mut text, false, false).unwrap();
    let commas = ",".repeat(text.iter().filter(|&&byte| byte == b',').count() - 1);
    (0..rows).for_each(|cell| text.extend(format!("{cell},\"a\nb\"{commas}\n").bytes()));
    text
}

/// The cells that are left, and the files.
fn repaired(dir: &Path, files: [&[u8]; 4]) -> (Result<u32>, [Vec<u8>; 4]) {
    NAMES.iter().zip(files).for_each(|(name, bytes)| fs::write(dir.join(name), bytes).unwrap());
    let cells = repair(dir, u64::MAX, GROUP_ENDS).map(|repaired| repaired.cells);
    (cells, NAMES.map(|name| fs::read(dir.join(name)).unwrap()))
}

#[test]
fn a_table_that_was_edited_is_refused_and_kept() {
    let (folder, rows) = (tempfile::tempdir().unwrap(), results(2));
    for (steps, cause) in [
        (&b"cell;rank\n0;0\n1;0\n"[..], "its line 2 starts with no cell"),
        (b"cell,rank\n1,0\n0,0\n", "its line 3 is out of order"),
    ] {
        let files = [&rows, steps, CLOCKS, EVENTS];
        let (cells, after) = repaired(folder.path(), files);
        assert!(cells.unwrap_err().to_string().contains(&format!("steps.csv: {cause}")));
        assert_eq!(after, files);
    }
}

#[test]
fn the_zeros_that_a_power_cut_leaves_are_cut_off() {
    let (folder, steps) = (tempfile::tempdir().unwrap(), b"cell,rank\n0,0\n\0\0\0,1\n2,0\n");
    let (cells, after) = repaired(folder.path(), [&results(2), steps, CLOCKS, EVENTS]);
    assert_eq!((cells, &after[0], &after[1][..]), (Ok(1), &results(1), &b"cell,rank\n0,0\n"[..]));
}

/// The input is the four files, with a marker between them.
#[test]
fn fuzz_resume() {
    const MARKER: u8 = 0xff;
    let folder = tempfile::tempdir().unwrap();
    let seeds = [results(4), results(2)].map(|rows| [&rows, STEPS, CLOCKS, EVENTS].join(&MARKER));
    collbench_testing::fuzz::run(&[&seeds[0], &seeds[1]], |bytes| {
        let mut parts = bytes.splitn(NAMES.len(), |&byte| byte == MARKER);
        let before = NAMES.map(|_| parts.next().unwrap_or_default());
        let (cells, after) = repaired(folder.path(), before);
        assert!(bytes != seeds[0] || cells == Ok(4));
        let Ok(cells) = cells else { return assert_eq!(after, before) };
        assert!(before.iter().zip(&after).all(|(before, after)| before.starts_with(after)));
        assert_eq!(csv::Reader::from_reader(&after[0][..]).byte_records().count(), cells as usize);
        assert_eq!(repaired(folder.path(), after.each_ref().map(Vec::as_slice)), (Ok(cells), after));
    });
}
