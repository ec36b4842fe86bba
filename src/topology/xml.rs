//! Topology and graph files as trees of elements, with line numbers for messages.

use std::fmt::{Display, Write};
use std::path::Path;

use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, XmlVersion};

use crate::error::{Error, Result};
use crate::settings::{parse_integer, read_text};

const MAX_DEPTH: usize = 32;
const MAX_ELEMENTS: usize = 20_000;

/// A parsed file.
pub struct Document {
    /// The path, for messages.
    pub name: String,
    pub root: Element,
    /// Lines that are good XML, but that NCCL's own reader refuses, and why.
    refused_by_nccl: Vec<(u32, &'static str)>,
}

#[derive(Clone, Debug, Default)]
pub struct Element {
    pub name: String,
    pub line: u32,
    pub attributes: Vec<(String, String)>,
    pub children: Vec<Element>,
}

/// What the user should know about their input. A message that applies to many lines is given once.
#[derive(Default)]
pub struct Warnings(Vec<Warning>);

struct Warning {
    place: Option<String>,
    message: String,
    repeats: usize,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&path.display().to_string(), &read_text(path)?)
    }

    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let line_ends: Vec<usize> = text.match_indices('\n').map(|(offset, _)| offset).collect();
        let line_at = |offset: u64| line_ends.partition_point(|&end| end < offset as usize) as u32 + 1;
        let bad = |line: u32, cause: &dyn Display| Error::invalid(format_args!("{name}:{line}"), cause);
        let mut reader = Reader::from_str(&text);
        let (mut open, mut root, mut refused_by_nccl) = (Vec::<Element>::new(), None, Vec::new());
        let mut elements = 0;
        loop {
            let line = line_at(reader.buffer_position());
            let event = reader.read_event().map_err(|cause| bad(line_at(reader.error_position()), &cause))?;
            let last_line = line_at(reader.buffer_position());
            match &event {
                Event::Start(tag) | Event::Empty(tag) => {
                    elements += 1;
                    if root.is_some() {
                        return Err(bad(line, &"there is a second root element"));
                    } else if open.len() == MAX_DEPTH {
                        return Err(bad(line, &format!("elements are nested more than {MAX_DEPTH} deep")));
                    } else if elements > MAX_ELEMENTS {
                        return Err(bad(line, &format!("there are more than {MAX_ELEMENTS} elements")));
                    } else if last_line > line {
                        refused_by_nccl.push((line, "a line break inside a tag"));
                    }
                    let element = Element::from_tag(tag, line).map_err(|cause| bad(line, &cause))?;
                    if element.attributes.len() > 16
                        || element.attributes.iter().any(|(_, value)| value.len() > 255)
                    {
                        refused_by_nccl
                            .push((line, "over 16 attributes in a tag, or over 255 characters in one"));
                    }
                    if open
                        .first()
                        .is_some_and(|root| root.name == "system" && root.get("version") == Some("1"))
                        && elements == 257
                    {
                        refused_by_nccl.push((line, "over 256 elements"));
                    }
                    open.push(element);
                }
                Event::Decl(_) => refused_by_nccl.push((line, "an <?xml?> line")),
                Event::Text(text) if text.xml10_content().trim_ascii().is_empty() => {
                    let has_tab = text.xml10_content().contains('\t');
                    refused_by_nccl.extend(has_tab.then_some((last_line, "indentation by tabs")));
                }
                Event::Text(_) | Event::CData(_) | Event::GeneralRef(_) => {
                    return Err(bad(line, &"there is text where an XML element should be"));
                }
                Event::Eof => {
                    return match (open.last(), root) {
                        (Some(last), _) => Err(bad(last.line, &format!("<{}> is never closed", last.name))),
                        (None, None) => Err(bad(line, &"the file has no XML element")),
                        (None, Some(root)) => Ok(Self { name: name.into(), root, refused_by_nccl }),
                    };
                }
                _ => {}
            }
            if matches!(event, Event::Empty(_) | Event::End(_))
                && let Some(closed) = open.pop()
            {
                match open.last_mut() {
                    Some(parent) => parent.children.push(closed),
                    None => root = Some(closed),
                }
            }
        }
    }

    /// Checks the root's name, and warns of syntax that would stop a job.
    pub fn expect_root(&self, name: &str, warnings: &mut Warnings) -> Result<()> {
        if self.root.name != name {
            return Err(self.error(&self.root, format!("the root should be <{name}>")));
        }
        for (line, what) in &self.refused_by_nccl {
            warnings.at(self, *line, format!("NCCL refuses a file with {what}"));
        }
        Ok(())
    }

    pub fn error(&self, element: &Element, cause: impl Display) -> Error {
        Error::invalid(format_args!("{}:{}: <{}>", self.name, element.line, element.name), cause)
    }

    /// An attribute that `parse` must accept if it is there. `what` says what it should have been.
    pub fn optional<T>(
        &self,
        element: &Element,
        name: &str,
        what: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = |text: &str| self.error(element, format!("{name}={text:.60?} is not {what}"));
        element.get(name).map(|text| parse(text).ok_or_else(|| wrong(text))).transpose()
    }

    pub fn required<T>(
        &self,
        element: &Element,
        name: &str,
        what: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<T> {
        self.optional(element, name, what, parse)?
            .ok_or_else(|| self.error(element, format!("`{name}` is missing")))
    }

    pub fn integer(&self, element: &Element, name: &str) -> Result<Option<i32>> {
        self.optional(element, name, "a whole number", integer)
    }

    pub fn count(&self, element: &Element, name: &str) -> Result<u32> {
        self.required(element, name, "a whole number from 0 up", |text| integer(text)?.try_into().ok())
    }
}

/// As in NCCL, an empty attribute is 0.
fn integer(text: &str) -> Option<i32> {
    if text.is_empty() { Some(0) } else { parse_integer(text)?.try_into().ok() }
}

/// A finite number from 0 up.
pub fn amount(text: &str) -> Option<f32> {
    if text.is_empty() { Some(0.0) } else { text.parse().ok().filter(|value| (0.0..1e9).contains(value)) }
}

/// Hexadecimal, with or without `0x`.
pub fn hexadecimal(text: &str) -> Option<u64> {
    u64::from_str_radix(text.to_ascii_lowercase().trim_start_matches("0x"), 16).ok()
}

impl Element {
    pub fn new(name: &str, attributes: &[(&str, String)], children: Vec<Self>) -> Self {
        let attributes = attributes.iter().map(|(key, value)| (key.to_string(), value.clone())).collect();
        Self { name: name.into(), line: 0, attributes, children }
    }

    fn from_tag(tag: &BytesStart, line: u32) -> Result<Self, String> {
        let mut attributes = Vec::new();
        for attribute in tag.attributes() {
            let attribute = attribute.map_err(|cause| cause.to_string())?;
            let value =
                attribute.normalized_value(XmlVersion::Implicit1_0).map_err(|cause| cause.to_string())?;
            attributes.push((attribute.key.0.to_string(), value.trim_ascii().to_string()));
        }
        Ok(Self { name: tag.name().0.into(), line, attributes, children: Vec::new() })
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.attributes.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Self> {
        self.children.iter().filter(move |child| child.name == name)
    }

    /// The element as NCCL lays it out, which NCCL can read.
    pub fn to_xml(&self) -> String {
        let mut text = String::new();
        self.write(&mut text, 0).expect("writing to a string cannot fail");
        text
    }

    fn write(&self, text: &mut String, indent: usize) -> std::fmt::Result {
        write!(text, "{:indent$}<{}", "", self.name)?;
        for (key, value) in &self.attributes {
            write!(text, " {key}=\"{}\"", quick_xml::escape::escape(value.as_str()))?;
        }
        if self.children.is_empty() {
            return writeln!(text, "/>");
        }
        writeln!(text, ">")?;
        self.children.iter().try_for_each(|child| child.write(text, indent + 2))?;
        writeln!(text, "{:indent$}</{}>", "", self.name)
    }
}

impl Warnings {
    pub fn at(&mut self, document: &Document, line: u32, message: impl Into<String>) {
        self.push(Some(format!("{}:{line}", document.name)), message.into());
    }

    pub fn add(&mut self, message: impl Into<String>) {
        self.push(None, message.into());
    }

    fn push(&mut self, place: Option<String>, message: String) {
        match self.0.iter_mut().find(|known| known.message == message) {
            Some(known) => known.repeats += 1,
            None => self.0.push(Warning { place, message, repeats: 0 }),
        }
    }

    pub fn lines(&self) -> Vec<String> {
        let line = |Warning { place, message, repeats }: &Warning| match (place, repeats) {
            (None, _) => message.clone(),
            (Some(place), 0) => format!("{place}: {message}"),
            (Some(place), _) => format!("{place} and {repeats} more: {message}"),
        };
        self.0.iter().map(line).collect()
    }
}
