//! Reads a text file as editors on any system save it.

use std::io::Read;
use std::path::Path;

use crate::collective::size;
use crate::error::{Error, Result};

/// The text of a configuration file or the like, which is never large.
pub fn read_text(path: &Path) -> Result<String> {
    read_text_up_to(path, 16 << 20)
}

/// A file's text, from UTF-8 or UTF-16, without its byte-order mark.
pub fn read_text_up_to(path: &Path, most_bytes: u64) -> Result<String> {
    let unreadable = |cause: std::io::Error| Error::invalid(path.display(), cause);
    let too_large =
        || Error::invalid(path.display(), format!("the file is larger than {}", size::format(most_bytes)));
    let file = std::fs::File::open(path).map_err(unreadable)?;
    let length = file.metadata().map_err(unreadable)?.len();
    if length > most_bytes {
        return Err(too_large());
    }
    // A pipe has no length, so the read is limited too.
    let mut bytes = Vec::with_capacity(length as usize + 1);
    file.take(most_bytes + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() as u64 > most_bytes { Err(too_large()) } else { Ok(decode(bytes)) }
}

/// Every name and value that matters is ASCII, so a Latin-1 comment may lose its accents.
fn decode(bytes: Vec<u8>) -> String {
    let units = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().map(|&pair| unit(pair))))
    };
    let mut text = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => units(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => units(u16::from_be_bytes),
        _ => String::from_utf8(bytes)
            .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()),
    };
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    text
}
