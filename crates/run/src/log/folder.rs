//! A folder of logs, searched to any depth, and what else people leave in one.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use collbench_core::{Error, Result};
use collbench_files::read_data;
use rayon::prelude::*;
use walkdir::WalkDir;

use super::{Contents, Logs, died_silently};
use crate::{MANIFEST_FILE, RESULTS_FILE};

const MAX_FILES: usize = 200_000;
/// This bounds the memory.
const MAX_ROWS: usize = 4_000_000;
/// So many files are read in parallel before their rows are joined, so that no row is held twice.
const BATCH_FILES: usize = 256;
/// The warning about other files names this many.
const MOST_LISTED: usize = 8;

/// Documents, code and tables may quote a log or an error message, so they are not searched.
const OTHER_EXTENSIONS: [&str; 24] = [
    "md", "rst", "html", "pdf", "png", "jpg", "svg", "sh", "sbatch", "py", "ipynb", "c", "cc", "cpp", "cu",
    "h", "yaml", "yml", "toml", "xml", "csv", "tsv", "xlsx", "bin",
];
/// Scripts, programs and core dumps.
const OTHER_STARTS: [&[u8]; 2] = [b"#!", b"\x7fELF"];
const ARCHIVE_EXTENSIONS: [&str; 9] = ["tar", "tgz", "zip", "7z", "rar", "xz", "bz2", "zst", "lz4"];

/// What a file turned out to be.
enum Found {
    /// With the checksum of the text.
    Tests(Box<Logs>, u32),
    Stray(Stray),
}

/// A file that gave no test.
enum Stray {
    Empty,
    /// Text with no trace of nccl-tests.
    NoTest,
    /// It was not searched.
    Other,
    /// It may hold tests.
    Unreadable(Error),
}

/// `None` if no file in it holds a test, or may.
pub fn read_folder(folder: &Path) -> Result<Option<Contents>> {
    let (paths, unreadable) = list(folder)?;
    let (mut all, mut checksums) = (Logs::default(), crc32fast::Hasher::new());
    let (mut logs, mut strays) = (Vec::new(), Vec::new());
    for batch in paths.chunks(BATCH_FILES) {
        let read = |path: &PathBuf| read(path).unwrap_or_else(|cause| Found::Stray(Stray::Unreadable(cause)));
        for (path, found) in batch.iter().zip(batch.par_iter().map(read).collect::<Vec<_>>()) {
            match found {
                Found::Tests(tests, checksum) => {
                    checksums.update(&checksum.to_le_bytes());
                    all.append(*tests);
                    logs.push(path.clone());
                }
                Found::Stray(stray) => strays.push((path, stray)),
            }
        }
        if all.contents.rows.len() > MAX_ROWS {
            return Err(Error::invalid(
                folder.display(),
                format!("its logs have more than {MAX_ROWS} results"),
            ));
        }
    }
    all.contents.missing.extend(unreadable);
    add_strays(folder, &logs, strays, &mut all.contents);
    let is_run = !logs.is_empty() || !all.contents.missing.is_empty();
    Ok(is_run.then(|| Contents { logs, checksum: checksums.finalize(), ..all.finish(folder) }))
}

/// Those that may hold a test are missing, and the others are named in a warning.
fn add_strays(folder: &Path, logs: &[PathBuf], strays: Vec<(&PathBuf, Stray)>, contents: &mut Contents) {
    let patterns = HashSet::<_>::from_iter(logs.iter().map(|path| pattern(path)));
    let extensions = HashSet::<_>::from_iter(logs.iter().map(|path| extension(path)));
    let mut others = Vec::new();
    for (path, stray) in strays {
        // A healthy job's standard error is empty, even where that of others tells of a dead test.
        let could_be_log = extension(path) != "err";
        let is_named_alike = || patterns.contains(&pattern(path));
        let has_their_extension = || path.extension().is_some() && extensions.contains(&extension(path));
        match stray {
            Stray::Unreadable(cause) => contents.missing.push(format!("{cause}. This file is left out")),
            Stray::Empty if could_be_log && (is_named_alike() || has_their_extension()) => {
                contents.missing.push(died_silently(path));
            }
            Stray::Empty => {}
            Stray::NoTest if could_be_log && is_named_alike() => {
                contents
                    .missing
                    .push(format!("{}: it is named like the logs, and holds no test", path.display()));
            }
            Stray::NoTest | Stray::Other => {
                others.push(path.strip_prefix(folder).unwrap_or(path).to_string_lossy())
            }
        }
    }
    if !others.is_empty() {
        let rest = others.split_off(others.len().min(MOST_LISTED)).len();
        let more = if rest > 0 { format!(" and {rest} more") } else { String::new() };
        let warning =
            format!("{}: not taken for logs of nccl-tests: {}{more}", folder.display(), others.join(", "));
        contents.warnings.push(warning);
    }
}

/// The files in order of their names, each once, and a sentence for each entry that cannot be read. A run folder stands
/// for all that is in it, and hidden files are passed over.
fn list(folder: &Path) -> Result<(Vec<PathBuf>, Vec<String>)> {
    let (mut paths, mut unreadable, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    let mut entries = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter();
    while let Some(entry) = entries.next() {
        let (metadata, entry) = match entry.and_then(|entry| Ok((entry.metadata()?, entry))) {
            Ok(both) => both,
            Err(cause) if cause.depth() == 0 => return Err(Error::invalid(folder.display(), cause)),
            Err(cause) => {
                unreadable.extend(cause.io_error().map(|_| format!("{cause}. It is left out")));
                continue;
            }
        };
        let is_hidden = entry.depth() > 0 && entry.file_name().as_encoded_bytes().starts_with(b".");
        // A link such as `latest` leads to the same files again.
        let is_new = !is_hidden && seen.insert((metadata.dev(), metadata.ino()));
        let is_run = metadata.is_dir()
            && [MANIFEST_FILE, RESULTS_FILE].iter().all(|it| entry.path().join(it).exists());
        if metadata.is_dir() && (is_run || !is_new) {
            entries.skip_current_dir();
        }
        if is_new && (metadata.is_file() || is_run) {
            paths.push(entry.into_path());
        }
        if seen.len() > MAX_FILES {
            return Err(Error::invalid(folder.display(), format!("it has more than {MAX_FILES} files")));
        }
    }
    Ok((paths, unreadable))
}

fn read(path: &Path) -> Result<Found> {
    let (name, extension) = (name(path), extension(path));
    if path.is_dir() || name.starts_with("readme") || OTHER_EXTENSIONS.contains(&extension.as_str()) {
        return Ok(Found::Stray(Stray::Other));
    }
    if ARCHIVE_EXTENSIONS.contains(&extension.as_str()) {
        return Err(Error::invalid(path.display(), "it may hold logs, and must be unpacked first"));
    }
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(4).read_to_end(&mut start));
    read.map_err(|cause| Error::invalid(path.display(), cause))?;
    if OTHER_STARTS.iter().any(|other| start.starts_with(other)) {
        return Ok(Found::Stray(Stray::Other));
    }
    let text = read_data(path)?;
    Ok(match Logs::of_file(path, &text)? {
        Some(logs) => Found::Tests(Box::new(logs), crc32fast::hash(text.as_bytes())),
        None if text.trim().is_empty() => Found::Stray(Stray::Empty),
        None => Found::Stray(Stray::NoTest),
    })
}

/// In lower case, and without `.gz`.
fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase().trim_end_matches(".gz").into()
}

fn extension(path: &Path) -> String {
    name(path).rsplit_once('.').map_or("", |(_, extension)| extension).into()
}

/// What the names of one script's logs have in common.
fn pattern(path: &Path) -> String {
    name(path).replace(|c: char| c.is_ascii_digit(), "")
}
