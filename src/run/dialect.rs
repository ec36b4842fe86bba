//! How a person or a spreadsheet has saved a CSV file: its separator, its header's place and its numbers.

use std::borrow::Cow;

/// How many title lines may stand above the header.
const MAX_TITLE_LINES: usize = 100;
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

/// The number without its thousands separators, and whole if it is. `None` if the field is not a number in
/// this convention.
fn plain(field: &str, decimal: char, thousands: char) -> Option<Cow<'_, str>> {
    let are_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let (sign, unsigned) = field.strip_prefix(['-', '−']).map_or(("", field), |unsigned| ("-", unsigned));
    if !unsigned.starts_with(|c: char| c.is_ascii_digit()) {
        return None;
    }
    if are_digits(unsigned) && field.is_ascii() {
        return Some(field.into());
    }
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let (whole, fraction) = mantissa.split_once(decimal).unwrap_or((mantissa, ""));
    let exponent: i16 = exponent.parse().ok()?;
    let is_separator = |c: char| c == thousands || c.is_whitespace() || matches!(c, '\'' | '’');
    let mut groups = whole.split(is_separator);
    let first = groups.next()?;
    let is_grouped = first.len() <= 3 && !first.starts_with('0') && groups.all(|group| group.len() == 3);
    let whole: Cow<str> =
        if first == whole || !is_grouped { whole.into() } else { whole.replace(is_separator, "").into() };
    if !are_digits(&whole) || !(fraction.is_empty() || are_digits(fraction)) {
        return None;
    }
    // `4.096E+03` and `4096.0` are whole. `1.07E+09` has lost digits, and stays what no integer column takes.
    let shifted = usize::try_from(exponent).ok().and_then(|places| fraction.split_at_checked(places));
    Some(match shifted {
        Some((moved, rest)) if rest.bytes().all(|byte| byte == b'0') => {
            format!("{sign}{whole}{moved}").into()
        }
        _ if decimal == '.' && first.len() == whole.len() => field.into(),
        _ => format!("{sign}{whole}.{fraction}e{exponent}").into(),
    })
}
