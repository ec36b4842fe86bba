//! Reads a text file as editors on any system save it.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use collbench_core::collective::size;
use collbench_core::{Error, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

/// Of a table or a log.
pub const MAX_DATA_BYTES: u64 = 512 << 20;
const GZIP_START: &[u8] = b"\x1f\x8b";

/// The text of a file of settings.
pub fn read_config(path: &Path) -> Result<String> {
    read_text_up_to(path, 1 << 20)
}

/// The text of a file that is never large, such as a topology.
pub fn read_text(path: &Path) -> Result<String> {
    read_text_up_to(path, 16 << 20)
}

/// The text of a table or a log.
pub fn read_data(path: &Path) -> Result<String> {
    read_text_up_to(path, MAX_DATA_BYTES)
}

/// A file's text, from UTF-8, or from UTF-16 with a byte-order mark, gzipped or not. Every name and value that matters
/// is ASCII, so a file in another encoding loses only its accents.
pub fn read_text_up_to(path: &Path, most_bytes: u64) -> Result<String> {
    let unreadable = |cause: std::io::Error| Error::invalid(path.display(), cause);
    let too_large =
        || Error::invalid(path.display(), format!("the file is larger than {}", size::format(most_bytes)));
    let file = std::fs::File::open(path).map_err(unreadable)?;
    let length = file.metadata().map_err(unreadable)?.len();
    if length > most_bytes {
        return Err(too_large());
    }
    let mut file = BufReader::new(file);
    let is_gzip = file.fill_buf().map_err(unreadable)?.starts_with(GZIP_START);
    let bytes: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let decoded =
        DecodeReaderBytesBuilder::new().encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(bytes);
    // A pipe has no length, so the read is limited too.
    let (mut text, mut limited) = (String::with_capacity(length as usize), decoded.take(most_bytes + 1));
    let read = limited.read_to_string(&mut text);
    if limited.limit() == 0 { Err(too_large()) } else { read.map(|_| text).map_err(unreadable) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8], most_bytes: u64) -> Result<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_text_up_to(file.path(), most_bytes)
    }

    #[test]
    fn every_encoding_gives_the_same_text() {
        let text = "\u{feff}time = \"4 µs\"";
        let utf16 = |order: fn(u16) -> [u8; 2]| Vec::from_iter(text.encode_utf16().flat_map(order));
        for bytes in
            [text.as_bytes(), &text.as_bytes()[3..], &utf16(u16::to_le_bytes), &utf16(u16::to_be_bytes)]
        {
            assert_eq!(read(bytes, 100).unwrap(), "time = \"4 µs\"");
        }
        assert_eq!(read(b"4 \xb5s, 4 \xc2\xb5s \xc2", 100).unwrap(), "4 \u{fffd}s, 4 µs \u{fffd}");
    }

    #[test]
    fn the_limit_holds_for_the_file_and_for_its_text() {
        assert_eq!(read(b"1234", 4).unwrap(), "1234");
        for bytes in [&b"12345"[..], b"123\xff"] {
            assert!(read(bytes, 4).unwrap_err().to_string().contains("larger than 4 B"));
        }
    }
}
