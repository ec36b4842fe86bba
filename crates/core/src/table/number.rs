//! Numbers as spreadsheets save them: with thousands separators, either decimal mark, or an exponent.

use std::borrow::Cow;

use crate::{Error, Result};

/// What separates a number's whole part from its fraction.
#[derive(Clone, Copy, PartialEq)]
pub enum DecimalMark {
    Point,
    Comma,
    /// No number in the file shows which.
    Unknown,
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

pub fn is_number(field: &str) -> bool {
    plain(field, '.', ',').or_else(|| plain(field, ',', '.')).is_some()
}

/// A whole number in plain digits, if the field is one with thousands separators, a zero fraction or an exponent.
/// Other text is unchanged.
pub fn whole_number(field: &str) -> Result<Cow<'_, str>> {
    if let Some(digits) = field.strip_prefix('−') {
        return Ok(format!("-{digits}").into());
    }
    let refuse = |cause: &str| Err(Error::Invalid(format!("`{field}` {cause}. Save it in plain digits")));
    match [plain(field, '.', ','), plain(field, ',', '.')].map(|number| number.map(keep_if_whole)) {
        [Some(Some(one)), Some(Some(other))] if one != other => {
            refuse("may have a decimal mark or a thousands separator")
        }
        [Some(Some(number)), _] | [_, Some(Some(number))] => Ok(number),
        [None, None] => Ok(field.into()),
        _ => refuse("is not a whole number, or has lost digits"),
    }
}

fn keep_if_whole(number: Cow<str>) -> Option<Cow<str>> {
    Some(number).filter(|number| !number.contains(['.', 'e', 'E']))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_numbers_lose_their_formatting_unless_it_is_ambiguous() {
        for field in ["4096", "4,096", "4.096", "4\u{a0}096", "4096.0", "4096,00", "4.096E+03", "4.096,0"] {
            assert_eq!(whole_number(field).unwrap(), "4096", "{field}");
        }
        assert_eq!(["−1", "1.5M", "ring"].map(|field| whole_number(field).unwrap()), ["-1", "1.5M", "ring"]);
        for (field, cause) in
            [("12.000", "thousands separator"), ("1.07E+09", "lost digits"), ("1.5", "not a whole")]
        {
            assert!(whole_number(field).unwrap_err().to_string().contains(cause), "{field}");
        }
    }
}
