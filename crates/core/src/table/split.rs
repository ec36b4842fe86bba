//! Text into lines, and a line into fields.

/// Further fields of a line are passed over.
pub const MAX_FIELDS: usize = 2048;

/// The lines of a text with any line ends, each with its number.
pub fn lines(text: &str) -> impl Iterator<Item = (&str, u32)> {
    text.lines().flat_map(|line| line.split('\r')).zip(1..)
}

/// A line's fields, without its `#` comment and its empty fields at the end. The first of `;`, a tab and `,` that
/// stands outside quotes separates them, but tabs beside a comma or at the line's ends are only padding.
pub fn fields(line: &str) -> Vec<String> {
    let data = line.split('#').next().unwrap_or_default();
    let between_tabs = Vec::from_iter(data.split('\t').map(str::trim).filter(|part| !part.is_empty()));
    let separator = if data.split('"').step_by(2).any(|unquoted| unquoted.contains(';')) {
        b';'
    } else if between_tabs.windows(2).any(|pair| !pair[0].ends_with(',') && !pair[1].starts_with(',')) {
        b'\t'
    } else {
        b','
    };
    let mut fields = split(data, separator);
    while fields.last().is_some_and(String::is_empty) {
        fields.pop();
    }
    fields
}

/// A line's fields, without their quotes and the space around them.
pub fn split(line: &str, separator: u8) -> Vec<String> {
    let trimmed = |field: &str| field.trim().trim_matches('"').trim().to_owned();
    // Making a reader takes far longer than splitting a line, and only a quoted separator needs one.
    if !line.split('"').skip(1).step_by(2).any(|quoted| quoted.contains(char::from(separator))) {
        return line.split(char::from(separator)).take(MAX_FIELDS).map(trimmed).collect();
    }
    // To `csv`, a quote after a space is only text.
    let is_padding = |each: char| each.is_whitespace() && each != char::from(separator);
    let line = Vec::from_iter(line.split('"').map(|part| part.trim_end_matches(is_padding))).join("\"");
    let mut reader = csv::ReaderBuilder::new().delimiter(separator).from_reader(line.as_bytes());
    reader.headers().into_iter().flatten().take(MAX_FIELDS).map(trimmed).collect()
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
}
