//! Turns the elements of either dialect into a [`Document`], and reports missing and bad attributes.

use std::ops::RangeInclusive;

use collbench_core::settings::xml::{self, Element, excerpt};
use itertools::Itertools;

use super::document::{
    ACTIONS, Action, Address, BUFFERS, Block, COLLECTIVES, Document, FileFault, FileLocation, Gpu, Header,
    Instruction, PROTOCOLS, Quirks,
};
use crate::verify::{FaultKind, Faults};

const NESTING: [&str; 4] = ["algo", "gpu", "tb", "step"];
const MAX_RANKS: u32 = 1 << 16;
const MAX_CHANNELS: u32 = 1 << 16;
const MAX_ELEMENTS: usize = 1 << 23;
/// After this many faults, the rest of a file has nothing new to tell.
const MAX_FAULTS: usize = 10_000;
const MAX_COUNT: u32 = i32::MAX as u32;

/// The document, with GPUs and blocks sorted by id, if it has no faults.
pub fn parse(text: &str, faults: &mut Faults<FileFault>) -> Option<Document> {
    // Before they take memory. A tag has at least four bytes.
    let mut start_tags = text.split('<').skip(1).filter(|tag| !tag.starts_with('/'));
    if text.len() > 4 * MAX_ELEMENTS && start_tags.nth(MAX_ELEMENTS).is_some() {
        let cause = format!("too large to check: there are more than {MAX_ELEMENTS} elements");
        faults.at(FaultKind::BadValue, FileLocation::line(1), cause);
        return None;
    }
    let mut parser =
        Parser { faults, header: None, gpus: Vec::new(), known_depth: 0, quirks: Quirks::default() };
    let outcome = xml::walk(text, |element| parser.visit(element));
    let Parser { header, mut gpus, quirks, .. } = parser;
    if let Err(malformed) = outcome {
        // What seemed wrong with attributes may only be the effect of a lost quote.
        *faults = Faults::default();
        faults.at(FaultKind::Malformed, FileLocation::line(malformed.line), malformed.cause);
    }
    gpus.sort_by_key(|gpu| gpu.id);
    gpus.iter_mut().for_each(|gpu| gpu.blocks.sort_by_key(|block| block.id));
    header.filter(|_| faults.is_empty()).map(|header| Document { header: Header { quirks, ..header }, gpus })
}

struct Parser<'a> {
    faults: &'a mut Faults<FileFault>,
    header: Option<Header>,
    gpus: Vec<Gpu>,
    /// How many of the open elements follow [`NESTING`]. Other elements are ignored with all they hold.
    known_depth: usize,
    quirks: Quirks,
}

impl Parser<'_> {
    /// Returns whether to read on.
    fn visit(&mut self, element: &Element) -> bool {
        let site = FileLocation::line(element.line);
        self.known_depth = self.known_depth.min(element.depth);
        let expected = NESTING.get(element.depth).copied().unwrap_or_default();
        if self.known_depth < element.depth || !expected.eq_ignore_ascii_case(element.name) {
            if element.depth == 0 {
                let cause = format!("the root element is <{}>, not <algo>", excerpt(element.name));
                self.faults.at(FaultKind::Malformed, site, cause);
            }
            return element.depth > 0;
        }
        self.known_depth += 1;
        let mut attributes = Attributes { element, site, faults: self.faults, quirks: &mut self.quirks };
        if expected != element.name {
            attributes.note_other_case();
        }
        match (element.depth, self.gpus.last_mut()) {
            (0, _) => self.header = Some(attributes.header()),
            (2, Some(gpu)) => {
                attributes.site.gpu = Some(gpu.id);
                gpu.blocks.push(attributes.block());
            }
            (3, Some(gpu)) => {
                if let Some(block) = gpu.blocks.last_mut() {
                    attributes.site = FileLocation { gpu: Some(gpu.id), block: Some(block.id), ..site };
                    block.steps.push(attributes.step());
                }
            }
            _ => self.gpus.push(attributes.gpu()),
        }
        self.faults.count() < MAX_FAULTS
    }
}

/// Reads one element. A bad attribute is reported and gives a stand-in, so that the rest is still read.
struct Attributes<'a> {
    element: &'a Element<'a>,
    site: FileLocation,
    faults: &'a mut Faults<FileFault>,
    quirks: &'a mut Quirks,
}

impl<'a> Attributes<'a> {
    fn header(&mut self) -> Header {
        let (collective_name, collective) = self.choice("coll", &COLLECTIVES);
        let header = Header {
            line: self.site.line,
            has_name: self.get("name").is_some(),
            protocol: self.choice("proto", &PROTOCOLS).1,
            ranks: self.number("ngpus", 1..=MAX_RANKS),
            channels: self.number("nchannels", 1..=MAX_CHANNELS),
            chunks: self.number("nchunksperloop", 1..=MAX_COUNT),
            collective,
            collective_name,
            in_place: self.flag("inplace"),
            out_of_place: self.optional("outofplace", Self::flag),
            min_bytes: self.optional("minBytes", |this, name| this.number(name, 0..=u64::MAX)),
            max_bytes: self.optional("maxBytes", |this, name| this.number(name, 0..=u64::MAX)),
            threads: self.optional("nthreads", |this, name| this.number(name, 0..=MAX_COUNT)),
            quirks: Quirks::default(),
        };
        if !self.faults.is_empty() {
            return header;
        }
        let Header { ranks, chunks, .. } = header;
        if u64::from(chunks) % collective.most_blocks(ranks) != 0 {
            self.bad(format_args!(
                "{collective} needs nchunksperloop ({chunks}) to be a multiple of ngpus ({ranks})"
            ));
        }
        if header.placements().next().is_none() {
            self.bad("inplace and outofplace are both 0, so the file serves no call");
        }
        if let (Some(min), Some(max @ 1..)) = (header.min_bytes, header.max_bytes)
            && min > max
        {
            self.bad(format_args!("minBytes ({min}) is above maxBytes ({max})"));
        }
        header
    }

    fn gpu(&mut self) -> Gpu {
        let id = self.integer("id");
        self.site.gpu = Some(id).filter(|&id| id != i32::MIN);
        let chunks = ["i_chunks", "o_chunks", "s_chunks"].map(|name| self.number(name, 0..=MAX_COUNT));
        Gpu { line: self.site.line, id, chunks, blocks: Vec::new() }
    }

    fn block(&mut self) -> Block {
        let id = self.integer("id");
        self.site.block = Some(id).filter(|&id| id != i32::MIN);
        let [send, receive, channel] = ["send", "recv", "chan"].map(|name| self.integer(name));
        Block { line: self.site.line, id, send, receive, channel, steps: Vec::new() }
    }

    fn step(&mut self) -> Instruction {
        let number = self.integer("s");
        self.site.step = Some(number).filter(|&number| number != i32::MIN);
        let action = self.choice("type", &ACTIONS).1;
        let [source, destination] = [("srcbuf", "srcoff"), ("dstbuf", "dstoff")].map(|(buffer, offset)| {
            Address { buffer: self.choice(buffer, &BUFFERS).1, offset: self.integer(offset) }
        });
        let is_real = action != Action::Nop;
        let count = self.number("cnt", u32::from(is_real)..=MAX_COUNT) * u32::from(is_real);
        let dependency =
            Some((self.integer("depid"), self.integer("deps"))).filter(|&(block, _)| block != -1);
        let signals = self.flag("hasdep");
        Instruction { line: self.site.line, number, action, source, destination, count, dependency, signals }
    }

    fn bad(&mut self, cause: impl std::fmt::Display) {
        self.faults.at(FaultKind::BadValue, self.site, cause);
    }

    fn note_other_case(&mut self) {
        self.quirks.other_case_line.get_or_insert(self.site.line);
    }

    fn get(&mut self, name: &str) -> Option<&'a str> {
        let element = self.element;
        element.get(name).or_else(|| {
            let (_, value) = element.attributes().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
            self.note_other_case();
            Some(value)
        })
    }

    fn required(&mut self, name: &str) -> Option<&'a str> {
        let value = self.get(name);
        if value.is_none() {
            let cause = format!("<{}> lacks the attribute `{name}`", self.element.name);
            self.faults.at(FaultKind::MissingAttribute, self.site, cause);
        }
        value
    }

    fn optional<T>(&mut self, name: &str, read: impl FnOnce(&mut Self, &str) -> T) -> Option<T> {
        self.get(name).map(|_| read(self, name))
    }

    /// The stand-in is the start of the range.
    fn number<T>(&mut self, name: &str, range: RangeInclusive<T>) -> T
    where
        T: Copy + PartialOrd + std::str::FromStr + std::fmt::Display,
    {
        let (least, most) = (*range.start(), *range.end());
        let Some(text) = self.required(name) else { return least };
        let digits = text.strip_prefix(['-', '+']).unwrap_or(text);
        if digits.starts_with('0') && !matches!(digits.trim_start_matches('0').as_bytes(), [] | [b'1'..=b'7'])
        {
            self.quirks.octal_line.get_or_insert(self.site.line);
        }
        text.parse().ok().filter(|value| range.contains(value)).unwrap_or_else(|| {
            let text = excerpt(text);
            match !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()) {
                true => self.bad(format_args!("{name}=\"{text}\" is outside {least}..{most}")),
                false => self.bad(format_args!("{name}=\"{text}\" is not a decimal integer")),
            }
            least
        })
    }

    fn integer(&mut self, name: &str) -> i32 {
        self.number(name, i32::MIN..=i32::MAX)
    }

    fn flag(&mut self, name: &str) -> bool {
        self.number(name, 0..=1) == 1
    }

    /// The stand-in is the last entry.
    fn choice<T: Copy>(&mut self, name: &str, table: &[(&'static str, T)]) -> (&'static str, T) {
        let stand_in = table[table.len() - 1];
        let Some(text) = self.required(name) else { return stand_in };
        let found = table.iter().copied().find(|(spelling, _)| spelling.eq_ignore_ascii_case(text));
        if found.is_some_and(|(spelling, _)| spelling != text) {
            self.note_other_case();
        }
        found.unwrap_or_else(|| {
            let known = table.iter().map(|(spelling, _)| spelling).join(", ");
            self.bad(format_args!("{name}=\"{}\" is not one of {known}", excerpt(text)));
            stand_in
        })
    }
}
