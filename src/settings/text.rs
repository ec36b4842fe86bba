//! Reads a text file as editors on any system save it.

use std::io::Read;
use std::path::Path;

use crate::collective::size;
use crate::error::{Error, Result};

/// Decoding it takes up to two and a half times its size.
const MAX_UTF16_BYTES: u64 = 256 << 20;

/// The text of a file of settings.
pub fn read_config(path: &Path) -> Result<String> {
    read_text_up_to(path, 1 << 20)
}

/// The text of a file that is never large, such as a topology.
pub fn read_text(path: &Path) -> Result<String> {
    read_text_up_to(path, 16 << 20)
}

/// A file's text, from UTF-8 or UTF-16, without its byte-order mark.
pub fn read_text_up_to(path: &Path, most_bytes: u64) -> Result<String> {
    let unreadable = |cause: std::io::Error| Error::invalid(path.display(), cause);
    let too_large = |most_bytes| {
        Err(Error::invalid(path.display(), format!("the file is larger than {}", size::format(most_bytes))))
    };
    let file = std::fs::File::open(path).map_err(unreadable)?;
    let length = file.metadata().map_err(unreadable)?.len();
    if length > most_bytes {
        return too_large(most_bytes);
    }
    // A pipe has no length, so the read is limited too.
    let mut bytes = Vec::with_capacity(length as usize + 1);
    file.take(most_bytes + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    let most_bytes = if utf16_order(&bytes).is_some() { most_bytes.min(MAX_UTF16_BYTES) } else { most_bytes };
    if bytes.len() as u64 > most_bytes { too_large(most_bytes) } else { Ok(decode(bytes)) }
}

/// Every format starts with ASCII, so the order shows even without a mark.
fn utf16_order(bytes: &[u8]) -> Option<fn([u8; 2]) -> u16> {
    match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => Some(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => Some(u16::from_be_bytes),
        _ => None,
    }
}

/// Every name and value that matters is ASCII, so a file in any other encoding may lose its accents.
fn decode(bytes: Vec<u8>) -> String {
    let mut text = match utf16_order(&bytes) {
        Some(unit) => {
            let units = bytes.as_chunks().0.iter().map(|&pair| unit(pair));
            char::decode_utf16(units).map(|each| each.unwrap_or('?')).collect()
        }
        None => String::from_utf8(bytes).unwrap_or_else(|error| mend_utf8(error.into_bytes())),
    };
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    text
}

/// In place, since replacement characters would make a binary file four times as costly.
fn mend_utf8(mut bytes: Vec<u8>) -> String {
    let mut checked = 0;
    loop {
        match std::str::from_utf8(&bytes[checked..]) {
            Ok(_) => return String::from_utf8(bytes).expect("every bad byte is replaced"),
            Err(error) => checked += error.valid_up_to(),
        }
        let bad = bytes[checked..].iter_mut().take_while(|byte| !byte.is_ascii());
        bad.for_each(|byte| *byte = b'?');
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        let text = "\u{feff}time = \"4 µs\"";
        let utf16 = |order: fn(u16) -> [u8; 2]| Vec::from_iter(text.encode_utf16().flat_map(order));
        let (little, big) = (utf16(u16::to_le_bytes), utf16(u16::to_be_bytes));
        for bytes in [text.as_bytes(), &little, &big, &little[2..], &big[2..]] {
            assert_eq!(decode(bytes.to_vec()), "time = \"4 µs\"");
        }
        assert_eq!(decode(b"4 \xb5s, 4 \xc2\xb5s \xc2".to_vec()), "4 ?s, 4 µs ?");
    }
}
