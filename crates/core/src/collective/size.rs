//! Sizes and ranges as people write them: `64K`, `1.5M`, `1K..64M:x4`, `1M..8M:+1M`.

use crate::{Error, Result};

/// The most values that a range, or a list of them, may expand to.
pub const MAX_RANGE_VALUES: usize = 100_000;

/// Reads a whole number with an optional `K`, `M`, `G` or `T`, in powers of 1024.
pub fn parse(text: &str) -> Result<u64> {
    let text = text.trim();
    let bad = |cause: &str| Error::Invalid(format!("`{text}` {cause}"));
    let (number, unit) =
        text.split_at(text.trim_end_matches(|c: char| c.is_ascii_alphabetic() || c == ' ').len());
    let malformed = || bad("is not a number such as 4096, 64K or 1.5M");
    let shift = match unit.trim().to_ascii_lowercase().as_str() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return Err(malformed()),
    };
    let value =
        number.parse::<f64>().ok().filter(|number| number.is_sign_positive()).ok_or_else(malformed)?
            * (1u64 << shift) as f64;
    if value >= (1u64 << 53) as f64 {
        return Err(bad("is too large"));
    }
    if shift == 0 && value.fract() != 0.0 {
        return Err(bad("is not a whole number"));
    }
    Ok(value as u64)
}

/// Expands one value or one inclusive range. A range doubles unless it ends in `:xFACTOR` or `:+STEP`.
pub fn parse_range(text: &str) -> Result<Vec<u64>> {
    let Some((first, rest)) = text.split_once("..") else { return Ok(vec![parse(text)?]) };
    let bad = |cause: &str| Error::Invalid(format!("the range `{}` {cause}", text.trim()));
    let (last, step) = rest.split_once(':').unwrap_or((rest, "x2"));
    let (first, last) = (parse(first)?, parse(last)?);
    if first > last {
        return Err(bad("runs backwards"));
    }
    let (factor, increment) = match step.trim().split_at_checked(1) {
        Some(("x" | "X" | "*", factor)) => (parse(factor)?, 0),
        Some(("+", increment)) => (1, parse(increment)?),
        _ => return Err(bad("has a step that is neither xFACTOR nor +SIZE")),
    };
    if factor < 2 && increment == 0 {
        return Err(bad("never grows: use a factor of 2 or more, or add at least 1"));
    }
    // Zero cannot be multiplied into anything, so 1 follows it.
    let next = |value: &u64| Some(value.checked_mul(factor)?.checked_add(increment)?.max(1));
    let values: Vec<u64> = std::iter::successors(Some(first), next)
        .take_while(|&value| value <= last)
        .take(MAX_RANGE_VALUES + 1)
        .collect();
    if values.len() > MAX_RANGE_VALUES {
        return Err(bad(&format!("has more than {MAX_RANGE_VALUES} values")));
    }
    Ok(values)
}

/// Writes a size exactly, in the largest unit that divides it.
pub fn format(bytes: u64) -> String {
    match [(30, "GiB"), (20, "MiB"), (10, "KiB")].iter().find(|(shift, _)| bytes.trailing_zeros() >= *shift) {
        Some((shift, unit)) if bytes > 0 => format!("{} {unit}", bytes >> shift),
        _ => format!("{bytes} B"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_suffixes() {
        for (text, bytes) in [
            ("4096", 4096),
            ("64k", 65536),
            ("1.5M", 3 << 19),
            (" 1 GiB", 1 << 30),
            ("0", 0),
            ("4.096E+03", 4096),
        ] {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
        for text in ["", "K", "-1", "1.5", "12Q", "inf", "99999999T"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn ranges_multiply_or_add() {
        assert_eq!(parse_range("1K..4K").unwrap(), [1024, 2048, 4096]);
        assert_eq!(parse_range("1..20:x4").unwrap(), [1, 4, 16]);
        assert_eq!(parse_range("1K..3K:+1K").unwrap(), [1024, 2048, 3072]);
        assert_eq!(parse_range("0..2").unwrap(), [0, 1, 2]);
    }

    #[test]
    fn endless_ranges_are_refused() {
        for (text, cause) in [
            ("4K..1K", "backwards"),
            ("1..8:x1", "never grows"),
            ("1..8:+0", "never grows"),
            ("1..1G:+1", "more than"),
        ] {
            assert!(parse_range(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }

    #[test]
    fn formatting_loses_nothing() {
        assert_eq!([0, 1008, 1024, 3 << 19].map(format), ["0 B", "1008 B", "1 KiB", "1536 KiB"]);
    }
}
