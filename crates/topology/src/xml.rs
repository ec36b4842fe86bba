//! Topology and graph files as trees of elements, with line numbers for messages.

use std::fmt::{Display, Write};
use std::path::Path;
use std::sync::Arc;

use collbench_core::settings::{parse_integer, xml};
use collbench_core::{Error, Result};
use collbench_files::read_text;
use serde::{Deserialize, Serialize};

use super::warnings::Warnings;

const MAX_ELEMENTS: usize = 20_000;

/// A parsed file, or a detected machine.
#[derive(Clone, Serialize, Deserialize)]
pub struct Document {
    /// The path, for messages.
    pub name: String,
    pub root: Element,
    /// Lines that are good XML, but that NCCL's own reader refuses or passes over, each with its warning.
    #[serde(skip)]
    unfit_for_nccl: Vec<(u32, String)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Element {
    pub name: String,
    /// The name of its document, and its line there. The line is 0 unless the element was read.
    file: Arc<str>,
    line: u32,
    pub attributes: Vec<(String, String)>,
    pub children: Vec<Element>,
    /// Detection marks the devices that are in use.
    pub is_marked: bool,
}

impl Document {
    pub fn of(name: &str, mut root: Element) -> Self {
        root.set_file(&name.into());
        Self { name: name.into(), root, unfit_for_nccl: Vec::new() }
    }

    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&path.display().to_string(), &read_text(path)?)
    }

    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let bad = |line: u32, cause: &str| Error::invalid(format_args!("{name}:{line}"), cause);
        // The elements that are still open, from the root down.
        let (mut open, mut elements) = (Vec::<Element>::new(), 0);
        let (mut refused_by_nccl, mut capitals_line) = (refused_lines(&text), None);
        let walked = xml::walk_strictly(&text, |tag| {
            close(&mut open, tag.depth);
            let element = Element { line: tag.line, ..Element::new(&tag.name.to_ascii_lowercase()) };
            open.push(
                tag.attributes()
                    .fold(element, |element, (key, value)| element.with(&key.to_ascii_lowercase(), value)),
            );
            elements += 1;
            let is_nccls = open[0].name == "system" && open[0].get("version") == Some("1");
            let refusal = refused_tag(tag).or((is_nccls && elements == 257).then_some("over 256 elements"));
            refused_by_nccl.extend(refusal.map(|refusal| (tag.line, refusal)));
            capitals_line = capitals_line.or(has_capitals(tag).then_some(tag.line));
            elements <= MAX_ELEMENTS
        });
        walked.map_err(|malformed| bad(malformed.line, &malformed.cause))?;
        if elements > MAX_ELEMENTS {
            let cause = format!("there are more than {MAX_ELEMENTS} elements");
            return Err(bad(open[open.len() - 1].line, &cause));
        }
        close(&mut open, 1);
        let refused =
            refused_by_nccl.iter().map(|(line, what)| (*line, format!("NCCL refuses a file with {what}")));
        let capitals = "NCCL passes over an element or an attribute with capitals in its name";
        let unfit_for_nccl = refused.chain(capitals_line.map(|line| (line, capitals.into()))).collect();
        Ok(Self { unfit_for_nccl, ..Self::of(name, open.remove(0)) })
    }

    /// Whether any GPU in it has a rank, as none has in a vendor's partial file.
    pub fn has_ranks(&self) -> bool {
        self.root
            .descendants()
            .iter()
            .any(|(_, element)| element.name == "gpu" && element.get("rank").is_some())
    }

    /// Checks the root's name, warns of syntax that would stop a job, and returns the root's `version`.
    pub fn version(&self, root_name: &str, warnings: &mut Warnings) -> Result<u32> {
        if self.root.name != root_name {
            return Err(self.root.error(format!("the root should be <{root_name}>")));
        }
        self.unfit_for_nccl.iter().for_each(|(line, message)| warnings.at(&self.name, *line, message));
        self.root.count("version")
    }
}

/// Hands the open elements beyond the first `depth` to their parents.
fn close(open: &mut Vec<Element>, depth: usize) {
    while open.len() > depth.max(1) {
        let closed = open.pop();
        let parent = open.len() - 1;
        open[parent].children.extend(closed);
    }
}

/// Lines that start in a way that NCCL's reader refuses.
fn refused_lines(text: &str) -> Vec<(u32, &'static str)> {
    let refusal = |(line, number): (&str, u32)| {
        let (indentation, rest) = line.split_once('<').filter(|(before, _)| before.trim().is_empty())?;
        let declaration = rest.starts_with("?xml").then_some("an <?xml?> line");
        Some((number, declaration.or(indentation.contains('\t').then_some("indentation by tabs"))?))
    };
    text.split('\n').zip(1..).filter_map(refusal).collect()
}

fn refused_tag(tag: &xml::Element) -> Option<&'static str> {
    if tag.tag.contains('\n') {
        return Some("a line break inside a tag");
    }
    (tag.attributes().count() > 16 || tag.attributes().any(|(_, value)| value.len() > 255))
        .then_some("over 16 attributes in a tag, or over 255 characters in one")
}

fn has_capitals(tag: &xml::Element) -> bool {
    let mut names = tag.attributes().map(|(key, _)| key).chain([tag.name]);
    names.any(|name| name.contains(|each: char| each.is_ascii_uppercase()))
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
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        self.set(name, value);
        self
    }

    pub fn holding(self, children: impl IntoIterator<Item = Self>) -> Self {
        Self { children: children.into_iter().collect(), ..self }
    }

    fn set_file(&mut self, file: &Arc<str>) {
        self.file = file.clone();
        self.children.iter_mut().for_each(|child| child.set_file(file));
    }

    pub fn error(&self, cause: impl Display) -> Error {
        let line = if self.line == 0 { String::new() } else { format!(":{}", self.line) };
        Error::invalid(format_args!("{}{line}: <{}>", self.file, self.name), cause)
    }

    pub fn warn(&self, warnings: &mut Warnings, message: impl Into<String>) {
        warnings.at(&self.file, self.line, message);
    }

    /// An attribute that `parse` must accept if it is there. `what` says what it should have been.
    pub fn optional<T>(
        &self,
        name: &str,
        what: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = |text: &str| self.error(format!("{name}={text:.60?} is not {what}"));
        self.get(name).map(|text| parse(text).ok_or_else(|| wrong(text))).transpose()
    }

    pub fn required<T>(&self, name: &str, what: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T> {
        self.optional(name, what, parse)?.ok_or_else(|| self.error(format!("`{name}` is missing")))
    }

    pub fn integer(&self, name: &str) -> Result<Option<i32>> {
        self.optional(name, "a whole number", integer)
    }

    pub fn count(&self, name: &str) -> Result<u32> {
        self.required(name, "a whole number from 0 up", |text| integer(text)?.try_into().ok())
    }

    /// Every element below it with its parent, in the order of the file.
    pub fn descendants(&self) -> Vec<(&Self, &Self)> {
        self.children
            .iter()
            .flat_map(|child| [(self, child)].into_iter().chain(child.descendants()))
            .collect()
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
            self.children.push(Self::new(name));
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
