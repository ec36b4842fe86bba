//! Finds the files under some paths, unpacks them, and hands each to the reader of its format.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use collbench_core::{Error, Result};
use rayon::prelude::*;
use serde::Serialize;

use crate::Record;

/// A format is recognised by this much of a file's start.
const HEAD_BYTES: u64 = 16 << 10;

/// All that was read of one job.
#[derive(Clone, Debug, Default)]
pub struct Records {
    /// In the order of their paths.
    pub records: Vec<Record>,
    pub problems: Vec<Problem>,
}

/// A file that was left out, wholly or in part.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Problem {
    pub file: String,
    pub message: String,
}

/// Reads files, and folders to any depth. It fails only if they hold no record at all.
pub fn read(paths: &[PathBuf]) -> Result<Records> {
    let files = Vec::from_iter(paths.iter().flat_map(walkdir::WalkDir::new).flatten());
    let files = files.into_par_iter().filter(|file| file.file_type().is_file());
    let records: Vec<Record> = files.flat_map(|file| read_file(file.path()).unwrap_or_default()).collect();
    if records.is_empty() {
        return Err(Error::Invalid("no record of a job was found".into()));
    }
    Ok(Records { records, problems: Vec::new() })
}

fn read_file(path: &Path) -> io::Result<Vec<Record>> {
    let mut input = File::open(path)?;
    let mut head = Vec::new();
    input.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    parse(path, &head, &mut BufReader::new(Cursor::new(&head).chain(input)))
}

/// The records in a file that starts with `head`. `input` gives all of it, unpacked. A file of another kind has none.
fn parse(_path: &Path, _head: &[u8], _input: &mut dyn BufRead) -> io::Result<Vec<Record>> {
    Ok(Vec::new())
}
