//! Small tables of names and whole numbers, as people type them or a spreadsheet saves them.

use std::borrow::Cow;

use crate::{Error, Result};

/// How many title lines may stand above a header.
pub const MAX_TITLE_LINES: usize = 100;
/// Further fields of a line are passed over.
const MAX_FIELDS: usize = 2048;

/// The lines of a text with any line ends, each with its number.
pub fn lines(text: &str) -> impl Iterator<Item = (&str, u32)> {
    text.lines().flat_map(|line| line.split('\r')).zip(1..)
}

/// A line's fields, without its `#` comment and its empty fields at the end. The first of `;`, a tab and `,` that
/// stands outside quotes separates them, but tabs beside a comma or at the line's ends are only padding.
pub fn fields(line: &str) -> Vec<&str> {
    let data = line.split('#').next().unwrap_or_default();
    let by_tabs = || Vec::from_iter(split(data, '\t').filter(|part| !part.is_empty()));
    let separator = if split(data, ';').nth(1).is_some() {
        ';'
    } else if by_tabs().windows(2).any(|pair| !pair[0].ends_with(',') && !pair[1].starts_with(',')) {
        '\t'
    } else {
        ','
    };
    let mut fields = Vec::from_iter(split(data, separator).map(|field| field.trim_matches('"').trim()));
    while fields.last() == Some(&"") {
        fields.pop();
    }
    fields
}

/// The trimmed parts between those separators that stand outside quotes.
fn split(data: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut in_quotes = false;
    let separates = move |each: char| {
        in_quotes ^= each == '"';
        !in_quotes && each == separator
    };
    data.split(separates).take(MAX_FIELDS).map(str::trim)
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
pub fn plain(field: &str, decimal: char, thousands: char) -> Option<Cow<'_, str>> {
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
    fn fields_are_split_at_the_lines_own_separator() {
        assert_eq!(fields(" a , \"1,024\",,b,, # c; d"), ["a", "1,024", "", "b"]);
        assert_eq!(fields("1,024;2,048"), ["1,024", "2,048"]);
        assert_eq!(fields("\"1,024\""), ["1,024"]);
        assert!(fields("\"# a, b\",,").is_empty());
    }

    #[test]
    fn tabs_that_pad_a_line_do_not_separate_its_fields() {
        for line in ["a,1,b\t", "\ta,1,b", "a,1,b\t\t# c", "a,\t1 \t,\t\tb"] {
            assert_eq!(fields(line), ["a", "1", "b"], "{line:?}");
        }
        assert_eq!(fields("\t1,024\t\t\"2,048\"\t"), ["", "1,024", "", "2,048"]);
    }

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
