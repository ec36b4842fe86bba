//! Topology and graph files as trees of elements, with line numbers for messages.

use std::fmt::{Display, Write};
use std::path::Path;

use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, XmlVersion};
use serde::{Deserialize, Serialize};

use super::warnings::Warnings;
use crate::error::{Error, Result};
use crate::settings::{parse_integer, read_text};

const MAX_DEPTH: usize = 32;
const MAX_ELEMENTS: usize = 20_000;

/// A parsed file, or a detected machine.
#[derive(Clone, Serialize, Deserialize)]
pub struct Document {
    /// The path, for messages.
    pub name: String,
    pub root: Element,
    /// Lines that are good XML, but that NCCL's own reader refuses, and why.
    #[serde(skip)]
    refused_by_nccl: Vec<(u32, &'static str)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Element {
    pub name: String,
    /// It is 0 unless the element was read.
    pub line: u32,
    pub attributes: Vec<(String, String)>,
    pub children: Vec<Element>,
    /// Detection marks the devices that are in use.
    pub is_marked: bool,
}

impl Document {
    pub fn of(name: &str, root: Element) -> Self {
        Self { name: name.into(), root, refused_by_nccl: Vec::new() }
    }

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

    /// Whether any GPU in it has a rank, as none has in a vendor's partial file.
    pub fn has_ranks(&self) -> bool {
        fn is_within(element: &Element) -> bool {
            element.name == "gpu" && element.get("rank").is_some() || element.children.iter().any(is_within)
        }
        is_within(&self.root)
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
        let line = if element.line == 0 { String::new() } else { format!(":{}", element.line) };
        Error::invalid(format_args!("{}{line}: <{}>", self.name, element.name), cause)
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
        Self { name: name.into(), attributes, children, ..Self::default() }
    }

    fn from_tag(tag: &BytesStart, line: u32) -> Result<Self, String> {
        let mut attributes = Vec::new();
        for attribute in tag.attributes() {
            let attribute = attribute.map_err(|cause| cause.to_string())?;
            let value =
                attribute.normalized_value(XmlVersion::Implicit1_0).map_err(|cause| cause.to_string())?;
            attributes.push((attribute.key.0.to_string(), value.trim_ascii().to_string()));
        }
        Ok(Self { name: tag.name().0.into(), line, attributes, ..Self::default() })
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.attributes.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn set(&mut self, name: &str, value: impl Display) {
        match self.attributes.iter_mut().find(|(key, _)| key == name) {
            Some((_, old)) => *old = value.to_string(),
            None => self.attributes.push((name.into(), value.to_string())),
        }
    }

    /// Sets an attribute unless it is there.
    pub fn fill(&mut self, name: &str, value: impl Display) {
        if self.get(name).is_none() {
            self.set(name, value);
        }
    }

    /// The first child called `name`, which is added if there is none.
    pub fn child(&mut self, name: &str) -> &mut Self {
        let index = self.child_index(name);
        &mut self.children[index]
    }

    pub fn child_index(&mut self, name: &str) -> usize {
        self.children.iter().position(|child| child.name == name).unwrap_or_else(|| {
            self.children.push(Self::new(name, &[], Vec::new()));
            self.children.len() - 1
        })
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
