//! Reads XML as people save it, and hands over its elements with their line numbers.

use std::borrow::Cow;

use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, XmlVersion};

const MAX_DEPTH: usize = 64;
const MAX_ATTRIBUTES: usize = 256;
/// A message quotes this many characters of the file.
const QUOTED_CHARS: usize = 60;

/// A start tag.
pub struct Element<'a> {
    pub name: &'a str,
    pub line: u32,
    /// 0 for the root.
    pub depth: usize,
    /// The whole tag, as it is written.
    pub tag: &'a str,
    attributes: Vec<(&'a str, Cow<'a, str>)>,
}

/// Why a text is not XML.
pub struct Malformed {
    pub line: u32,
    pub cause: String,
}

impl Element<'_> {
    /// An attribute's value, without the space around it.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.attributes.iter().find(|(key, _)| *key == name).map(|(_, value)| value.trim_ascii())
    }

    pub fn attributes(&self) -> impl Iterator<Item = (&str, &str)> {
        self.attributes.iter().map(|(key, value)| (*key, value.trim_ascii()))
    }
}

/// Shows every element to `visit`, in order, until it returns false. Text between elements is passed over.
pub fn walk(text: &str, visit: impl FnMut(&Element) -> bool) -> Result<(), Malformed> {
    walk_with(text, true, visit)
}

/// The same, for a format in which such text can only be a damaged tag.
pub fn walk_strictly(text: &str, visit: impl FnMut(&Element) -> bool) -> Result<(), Malformed> {
    walk_with(text, false, visit)
}

fn walk_with(
    text: &str,
    allows_text: bool,
    mut visit: impl FnMut(&Element) -> bool,
) -> Result<(), Malformed> {
    let text = text.trim_start_matches('\u{feff}');
    let mut reader = Reader::from_str(text);
    let mut lines = Lines { text: text.as_bytes(), offset: 0, line: 1 };
    // The lines on which the open elements start.
    let mut open: Vec<u32> = Vec::new();
    let mut has_root = false;
    loop {
        let line = lines.at(reader.buffer_position());
        let malformed = |cause: String| Err(Malformed { line, cause });
        let (tag, has_children) = match reader.read_event() {
            Ok(Event::Start(tag)) => (tag, true),
            Ok(Event::Empty(tag)) => (tag, false),
            Ok(Event::End(_)) => {
                open.pop();
                continue;
            }
            Ok(Event::Text(text)) if text.xml10_content().trim_ascii().is_empty() => continue,
            Ok(Event::Text(_) | Event::CData(_) | Event::GeneralRef(_)) if open.is_empty() => {
                return malformed("there is text outside the root element".into());
            }
            Ok(Event::Text(_) | Event::CData(_) | Event::GeneralRef(_)) if !allows_text => {
                return malformed("there is text where an XML element should be".into());
            }
            Ok(Event::Eof) => {
                return match open.last() {
                    Some(start) => malformed(format!("the file ends inside the element of line {start}")),
                    None if has_root => Ok(()),
                    None => malformed("the file has no XML element".into()),
                };
            }
            Ok(_) => continue,
            Err(error) => {
                return Err(Malformed { line: lines.at(reader.error_position()), cause: innermost(&error) });
            }
        };
        if open.is_empty() && std::mem::replace(&mut has_root, true) {
            return malformed("there is a second root element".into());
        }
        if open.len() == MAX_DEPTH {
            return malformed(format!("elements are nested more than {MAX_DEPTH} deep"));
        }
        let attributes = attributes(&tag).map_err(|cause| Malformed { line, cause })?;
        if !visit(&Element { name: tag.name().0, line, depth: open.len(), tag: &tag, attributes }) {
            return Ok(());
        }
        if has_children {
            open.push(line);
        }
    }
}

fn attributes<'a>(tag: &'a BytesStart) -> Result<Vec<(&'a str, Cow<'a, str>)>, String> {
    let bad = |cause: String| format!("in <{}>: {cause}", excerpt(tag.name().0));
    let mut found: Vec<(&str, Cow<str>)> = Vec::with_capacity(12);
    for attribute in tag.attributes().with_checks(false) {
        let attribute = attribute.map_err(|error| bad(innermost(&error)))?;
        let key = attribute.key.0;
        if found.iter().any(|(other, _)| other.eq_ignore_ascii_case(key)) {
            return Err(bad(format!("`{}` is given twice", excerpt(key))));
        }
        if found.len() == MAX_ATTRIBUTES {
            return Err(bad(format!("there are more than {MAX_ATTRIBUTES} attributes")));
        }
        let value = match attribute.value.bytes().any(|byte| byte == b'&') {
            true => {
                attribute.normalized_value(XmlVersion::Implicit1_0).map_err(|error| bad(innermost(&error)))?
            }
            false => attribute.value,
        };
        found.push((key, value));
    }
    Ok(found)
}

/// The XML reader's errors keep their detail in the last of their sources.
fn innermost(error: &dyn std::error::Error) -> String {
    match error.source() {
        Some(source) => innermost(source),
        None => error.to_string().chars().filter(|c| !c.is_control()).take(4 * QUOTED_CHARS).collect(),
    }
}

/// The start of a text from a file, fit to print.
pub fn excerpt(text: &str) -> String {
    let start = text.chars().take(QUOTED_CHARS).flat_map(char::escape_debug);
    start.chain(text.chars().nth(QUOTED_CHARS).map(|_| '…')).collect()
}

/// Counts lines up to offsets that only grow.
struct Lines<'a> {
    text: &'a [u8],
    offset: usize,
    line: u32,
}

impl Lines<'_> {
    fn at(&mut self, offset: u64) -> u32 {
        let end = (offset as usize).clamp(self.offset, self.text.len());
        let ends_line = |&at: &usize| match self.text[at] {
            b'\n' => true,
            b'\r' => self.text.get(at + 1) != Some(&b'\n'),
            _ => false,
        };
        self.line += (self.offset..end).filter(ends_line).count() as u32;
        self.offset = end;
        self.line
    }
}
