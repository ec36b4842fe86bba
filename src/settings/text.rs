//! Reads a small text file as editors on any system save it.

use std::io::Read;
use std::path::Path;

use crate::error::{Error, Result};

const MAX_BYTES: u64 = 16 << 20;

/// A file's text, from UTF-8 or UTF-16, without its byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| Error::invalid(path.display(), cause))? as u64 > MAX_BYTES {
        return Err(Error::invalid(
            path.display(),
            format!("it is over the limit of {} MiB", MAX_BYTES >> 20),
        ));
    }
    Ok(decode_text(bytes))
}

fn decode_text(bytes: Vec<u8>) -> String {
    let units = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().map(|&pair| unit(pair))))
    };
    let text = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => units(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => units(u16::from_be_bytes),
        _ => String::from_utf8_lossy(&bytes).into_owned(),
    };
    text.trim_start_matches('\u{feff}').into()
}
