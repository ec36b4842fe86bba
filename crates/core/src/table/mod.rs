//! Tables as people type them and as spreadsheets save them.
//!
//! [`read`] takes a table with a header, and gives each row as a [`Record`]. Tuner rules and matrices need no header and
//! may have comments, so they are taken a line at a time, with [`lines`], [`fields`] and [`whole_number`].

mod number;
mod record;
mod split;

use std::io::Read;
use std::path::Path;

use csv::StringRecord;

use crate::collective::size;
use crate::{Error, Result};
pub use number::whole_number;
use number::{DecimalMark, is_number};
pub use record::Record;
use record::{Columns, TableSource, column_name, line_end};
use split::split;
pub use split::{fields, lines};

/// How many title lines may stand above a header.
pub const MAX_TITLE_LINES: usize = 100;
/// With any line breaks inside its quotes.
pub const MAX_ROW_BYTES: usize = 1 << 20;
const MAX_ROWS: usize = 1_000_000;

/// Hands each row of `text` to `visit`. The table may have any separator, decimal mark and letter case, title lines
/// and empty rows. Its header is the first line with most of `key_columns`. `path` is only for messages.
pub fn read(
    path: &Path,
    text: &str,
    key_columns: &[&str],
    visit: impl FnMut(&Record) -> Result<()>,
) -> Result<()> {
    let refuse = |cause: String| Error::invalid(path.display(), cause);
    let (header_offset, separator) = find_header(text, key_columns)
        .ok_or_else(|| refuse(format!("it has no header with the columns {}", key_columns.join(", "))))?;
    let body = &text[header_offset..];
    // Before any row takes memory.
    if body
        .split(line_end(text))
        .filter(|line| line.contains(char::is_alphanumeric))
        .nth(1 + MAX_ROWS)
        .is_some()
    {
        return Err(refuse(format!("it has more than {MAX_ROWS} rows")));
    }
    let mut source =
        TableSource { path, text: Some(text), header_offset, separator, decimal_mark: DecimalMark::Point };
    // Between commas, a number can hold a comma only in quotes.
    let mut quoted = body.split('"').skip(1).step_by(2);
    if separator != b',' || quoted.any(|field| field.contains(',') && is_number(field.trim())) {
        source.decimal_mark = find_decimal_mark(&source, body)?;
    }
    // Spreadsheets leave out empty fields at a row's end, but a file cut short may end inside a number.
    let may_be_short = |end_byte| end_byte < body.len() as u64 || body.ends_with(['\n', '\r']);
    for_each_record(&source, body.as_bytes(), may_be_short, visit)
}

/// Like [`read`], for a table of any length that is still as collbench wrote it.
pub fn stream(path: &Path, input: impl Read, visit: impl FnMut(&Record) -> Result<()>) -> Result<()> {
    let source =
        TableSource { path, text: None, header_offset: 0, separator: b',', decimal_mark: DecimalMark::Point };
    for_each_record(&source, input, |_| false, visit)
}

/// Whether [`read`] would find a header.
pub fn has_header(text: &str, key_columns: &[&str]) -> bool {
    find_header(text, key_columns).is_some()
}

/// A table's last line, where it has no line end.
pub struct UnendedLine {
    pub number: usize,
    pub offset: usize,
    /// `None` if the line stops before the last column.
    pub end: Option<LastField>,
}

pub struct LastField {
    pub column: String,
    pub value: String,
    /// The length of the same field on the line above.
    pub length_above: usize,
}

pub fn unended_line(text: &str, key_columns: &[&str]) -> Option<UnendedLine> {
    let (header_offset, separator) = find_header(text, key_columns)?;
    let offset = text.rfind(['\n', '\r']).filter(|&end| end > header_offset)? + 1;
    let line =
        Some(split(&text[offset..], separator)).filter(|line| line.iter().any(|field| !field.is_empty()))?;
    let header = split(text[header_offset..].split(['\n', '\r']).next()?, separator);
    let above = split(text[..offset].trim_end().rsplit(['\n', '\r']).next()?, separator);
    let last = header.len().checked_sub(1)?;
    let end = line.get(last).map(|value| LastField {
        column: column_name(&header[last]),
        value: value.clone(),
        length_above: above.get(last).map_or(0, String::len),
    });
    Some(UnendedLine { number: text.matches(line_end(text)).count() + 1, offset, end })
}

/// Adds one line of CSV text to `out`.
pub fn write_line(out: &mut Vec<u8>, fields: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(fields).map_err(|cause| Error::failed("encoding a CSV line", cause))?;
    writer.flush().map_err(|cause| Error::failed("encoding a CSV line", cause))
}

/// The header's offset and separator. A line that lacks some of `key_columns` is still the header, so that an error
/// can name them.
fn find_header(text: &str, key_columns: &[&str]) -> Option<(usize, u8)> {
    let mut offset = 0;
    let top = text.split_inclusive(line_end(text)).take(MAX_TITLE_LINES);
    for line in top.take_while(|line| line.len() <= MAX_ROW_BYTES) {
        for separator in *b",;\t|" {
            let names = Vec::from_iter(split(line, separator).iter().map(|name| column_name(name)));
            let found = key_columns.iter().filter(|column| names.iter().any(|name| name == *column)).count();
            if 2 * found > key_columns.len() {
                return Some((offset, separator));
            }
        }
        offset += line.len();
    }
    None
}

/// A spreadsheet that opens a file with the other mark reads 11.704 as 11704, so a mixture is refused.
fn find_decimal_mark(source: &TableSource, body: &str) -> Result<DecimalMark> {
    let mut first: Option<(DecimalMark, String)> = None;
    for_each_record(
        source,
        body.as_bytes(),
        |_| true,
        |record| {
            for field in record.fields.iter().map(str::trim) {
                let Some(mark) = DecimalMark::shown_by(field) else { continue };
                let (first_mark, example) = first.get_or_insert_with(|| (mark, field.to_owned()));
                if mark != *first_mark {
                    let cause = format!(
                        "`{field}` and `{example}` differ in their decimal mark. Use the original file"
                    );
                    return Err(Error::invalid(source.place(record.fields.position()), cause));
                }
            }
            Ok(())
        },
    )?;
    Ok(first.map_or(DecimalMark::Unknown, |(mark, _)| mark))
}

/// `input` starts with the header. `may_be_short` says whether the row that ends at a byte may lack fields.
fn for_each_record(
    source: &TableSource,
    input: impl Read,
    may_be_short: impl Fn(u64) -> bool,
    mut visit: impl FnMut(&Record) -> Result<()>,
) -> Result<()> {
    let malformed = |cause| Error::invalid(source.path.display(), cause);
    let input = input.take(MAX_ROW_BYTES as u64);
    let mut reader = csv::ReaderBuilder::new().delimiter(source.separator).flexible(true).from_reader(input);
    let header = reader.headers().map_err(malformed)?.clone();
    let (columns, mut fields) = (Columns::of(source.path, &header)?, StringRecord::new());
    let is_filled = |field: &str| !field.trim().is_empty();
    loop {
        reader.get_mut().set_limit(MAX_ROW_BYTES as u64);
        let has_row = reader.read_record(&mut fields);
        let refuse = |cause: String| Err(Error::invalid(source.place(fields.position()), cause));
        if reader.get_ref().limit() == 0 {
            let limit = size::format(MAX_ROW_BYTES as u64);
            return refuse(format!("the row is longer than {limit}. A quote may be open"));
        }
        if !has_row.map_err(malformed)? {
            return Ok(());
        }
        // Files that were joined repeat their header.
        if fields == header || !fields.iter().any(is_filled) {
            continue;
        }
        let is_short = fields.len() < header.len() && !may_be_short(reader.position().byte());
        if is_short || fields.len() > header.len() && fields.iter().skip(header.len()).any(is_filled) {
            return refuse(format!("it has {} fields, and the header has {}", fields.len(), header.len()));
        }
        visit(&Record { source, columns: &columns, fields: &fields })?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_read_whole_or_refused() {
        let size = |separator: &str, row: &str| {
            let (text, mut bytes) = (format!("bytes{separator}calls\n{row}\n"), 0);
            read("w.csv".as_ref(), &text, &["bytes", "calls"], |line| {
                assert_eq!(Vec::from_iter(line.column_names()), ["bytes", "calls"]);
                line.size("bytes").map(|size| bytes = size)
            })
            .map(|()| bytes)
            .map_err(|error| error.to_string())
        };
        for (separator, row, bytes) in [
            (",", "64K,1", 65_536),
            (",", "1.5 MiB,1", 1_572_864),
            (",", "\"1,024\",1", 1024),
            (",", "\"1,048,576\",1", 1_048_576),
            (",", "1.048576E+06,1", 1_048_576),
            (",", "4096.0,1", 4096),
            (";", "1,5M;1", 1_572_864),
            (";", "1.5M;1", 1_572_864),
            (";", "1.024;1", 1024),
            (";", "1.000;0,5", 1000),
            (";", "1 048 576;1", 1_048_576),
            ("\t", "1,024 B\t0.5", 1024),
        ] {
            assert_eq!(size(separator, row), Ok(bytes), "{row}");
        }
        for (separator, row, cause) in [
            (",", "1.07E+09,1", "lost digits"),
            (",", "1E+09,1", "lost digits"),
            (";", "1,07E+09;1", "lost digits"),
            (",", "1.024,1", "not a whole number"),
            (";", "1,500M;1", "a decimal mark or a thousands separator"),
            (";", "1,000;1", "a decimal mark or a thousands separator"),
            (",", ",1", "it is empty"),
            (",", "many,1", "not a number"),
        ] {
            let message = size(separator, row).unwrap_err();
            assert!(
                message.contains("line 2, column `bytes`") && message.contains(cause),
                "{row}: {message}"
            );
        }
    }

    fn refusal(text: &str) -> String {
        let calls = |record: &Record| record.required::<u32>("calls").map(drop);
        read("w.csv".as_ref(), text, &["bytes", "calls"], calls).unwrap_err().to_string()
    }

    #[test]
    fn a_message_names_the_line_that_an_editor_shows() {
        for end in ["\n", "\r\n", "\r"] {
            let message = refusal(&"Title\nbytes,calls\n8,1\n\n\n8,many\n".replace('\n', end));
            assert!(message.starts_with("w.csv, line 6, column `calls`"), "{end:?}: {message}");
        }
    }

    #[test]
    fn a_last_row_that_was_cut_is_refused_with_any_line_ends() {
        for end in ["\n", "\r\n", "\r"] {
            let message = refusal(&"bytes,calls,nodes\n8,1\n\n8,12".replace('\n', end));
            assert_eq!(message, "w.csv, line 4: it has 2 fields, and the header has 3", "{end:?}");
        }
    }
}
