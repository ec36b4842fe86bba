//! How a person or a spreadsheet has saved a CSV file: its separator, its header's place and its numbers.

use std::borrow::Cow;

use collbench_core::settings::sheet::{MAX_TITLE_LINES, plain};

/// With any line breaks inside its quotes.
pub const MAX_ROW_BYTES: usize = 1 << 20;
/// Further columns are passed over.
pub const MAX_COLUMNS: usize = 1000;

/// Where a table starts in a text.
pub struct Start {
    pub separator: u8,
    pub offset: usize,
    pub lines_above: u64,
}

/// What separates a number's whole part from its fraction.
#[derive(Clone, Copy, PartialEq)]
pub enum DecimalMark {
    Point,
    Comma,
    /// No number in the file shows which.
    Unknown,
}

/// A column's name, without what does not tell names apart.
pub fn column_name(text: &str) -> String {
    text.trim().trim_matches('"').trim().to_lowercase().replace([' ', '-'], "_")
}

/// The first line that has most of `columns`. One that lacks some is still the header, so that an error can
/// name them.
pub fn find_header(text: &str, columns: &[&str]) -> Option<Start> {
    let mut offset = 0;
    let line_end = if text.contains('\n') { '\n' } else { '\r' };
    for (line, lines_above) in text.split_inclusive(line_end).take(MAX_TITLE_LINES).zip(0..) {
        if line.len() > MAX_ROW_BYTES {
            return None;
        }
        for separator in *b",;\t|" {
            let names: Vec<String> =
                line.split(char::from(separator)).take(MAX_COLUMNS).map(column_name).collect();
            let found = columns.iter().filter(|column| names.iter().any(|name| name == *column)).count();
            if 2 * found > columns.len() {
                return Some(Start { separator, offset, lines_above });
            }
        }
        offset += line.len();
    }
    None
}

pub fn is_number(field: &str) -> bool {
    plain(field, '.', ',').or_else(|| plain(field, ',', '.')).is_some()
}

impl DecimalMark {
    /// The mark that a field must be using, if it is a number in only one of the two conventions.
    pub fn shown_by(field: &str) -> Option<Self> {
        if !field.contains(['.', ',']) {
            return None;
        }
        match (plain(field, '.', ',').is_some(), plain(field, ',', '.').is_some()) {
            (true, false) => Some(Self::Point),
            (false, true) => Some(Self::Comma),
            _ => None,
        }
    }

    /// A number as Rust reads it, and other text unchanged. `None` if it could be either of two numbers.
    pub fn normalise(self, field: &str) -> Option<Cow<'_, str>> {
        // Nearly every field is a word, or a number as collbench writes it.
        let is_word = field.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let is_fraction =
            || !field.ends_with('0') && field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.'));
        if is_word || (self == Self::Point && is_fraction()) {
            return Some(field.into());
        }
        let number = match self {
            Self::Point => plain(field, '.', ','),
            Self::Comma => plain(field, ',', '.'),
            Self::Unknown => match (plain(field, '.', ','), plain(field, ',', '.')) {
                (Some(one), Some(other)) if one != other => return None,
                (one, other) => one.or(other),
            },
        };
        Some(number.unwrap_or(field.into()))
    }
}
