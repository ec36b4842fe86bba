//! Sorts a log's lines into tests, and joins the rows that other output has cut.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

use collbench_core::collective::Backend;

use super::columns::LogColumns;
use super::line::{self, Interruption, LogLine, RankLine};
use super::sizes::SizeRange;
use crate::{Engine, Status};

/// How far back a line's test is looked for, and so how many jobs may write at once.
const MAX_CONCURRENT_TESTS: usize = 1024;
/// How far back a row is looked for that comes again after its table.
const MAX_SUMMARISED_ROWS: usize = 256;
/// Debug lines do not count. This bounds the memory that rows take.
const MAX_LINES: usize = 500_000;
/// A longer line is something else's.
const MAX_LINE_BYTES: usize = 8192;

/// One start of one of nccl-tests' programs.
#[derive(Default)]
pub struct LoggedTest {
    pub first_line: usize,
    /// What the launcher puts before its lines.
    pub prefix: String,
    pub section: Section,
    /// The program's name, from its own output.
    pub program: Option<String>,
    /// A program's name from an earlier line, which may or may not be this test's.
    pub echoed_program: Option<String>,
    /// Set if `collbench perf` wrote the test.
    pub engine: Option<(Engine, Backend)>,
    pub aggregate: Option<u32>,
    pub graph: bool,
    pub sizes: Option<SizeRange>,
    pub ranks: Vec<RankLine>,
    pub ranks_per_process: Option<u32>,
    /// The count in rccl-tests' JSON, which lists no ranks.
    pub stated_ranks: Option<u32>,
    /// Set if only the file's format shows that RCCL ran.
    pub is_rccl: bool,
    pub versions: BTreeMap<&'static str, String>,
    pub settings: BTreeMap<String, String>,
    /// NCCL's own count of nodes, by the ranks of its communicator.
    pub nccl_nodes: BTreeMap<u32, u32>,
    /// The one that NCCL says it uses.
    pub network: Option<String>,
    pub in_place_only: bool,
    pub header: Option<LogColumns>,
    /// Each row's line number and fields.
    pub rows: Vec<(usize, Vec<String>)>,
    /// The lines of rows that are under no header, and that repeat none of `rows`.
    pub stray_rows: Vec<usize>,
    /// What the footer says, if there is one.
    pub check_failed: Option<bool>,
    /// The first error, after the name of the host that reported it.
    pub failure: Option<(Status, String)>,
}

/// The parts of a test's output, in order. A part that comes too late starts another test.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Section {
    #[default]
    Nothing,
    Release,
    Starting,
    Options,
    Ranks,
    Table,
    Footer,
}

#[derive(Default)]
struct Scanner {
    tests: Vec<LoggedTest>,
    hosts: HashSet<String>,
    echoed_program: Option<String>,
    lines_taken: usize,
}

/// The error is the cause.
pub fn tests(text: &str) -> Result<Vec<LoggedTest>, String> {
    let mut scanner = Scanner::default();
    let separator = if text.contains('\n') { '\n' } else { '\r' };
    for (text, number) in text.split(separator).zip(1..).filter(|(text, _)| text.len() <= MAX_LINE_BYTES) {
        scanner.scan(number, text);
        if scanner.lines_taken > MAX_LINES {
            return Err(format!("it has more than {MAX_LINES} lines of nccl-tests' own"));
        }
    }
    Ok(scanner.tests)
}

impl Scanner {
    fn scan(&mut self, number: usize, text: &str) {
        if let Some(row) = line::plain_row(text) {
            return self.take(number, String::new(), row);
        }
        for piece in split_at_tags(&without_colours(text)).flat_map(split_at_next_test) {
            let (own, interruption) = line::split_interruption(piece, &self.hosts);
            if let Some((prefix, line)) = line::parse(own) {
                self.take(number, prefix, line);
            }
            if let Some(interruption) = interruption {
                self.note(number, interruption);
            }
        }
    }

    fn take(&mut self, number: usize, prefix: String, line: LogLine) {
        self.lines_taken += 1;
        match &line {
            LogLine::Command(program) => return self.echoed_program = Some((*program).to_owned()),
            LogLine::Rank(rank) => drop(self.hosts.insert(rank.host.clone())),
            _ => {}
        }
        let section = Section::of(&line);
        let current = self.current(&prefix);
        let index = match section {
            Some(section) if current.is_none_or(|index| self.tests[index].has_passed(section, &line)) => {
                self.start(number, prefix);
                Some(self.tests.len() - 1)
            }
            _ => current,
        };
        if let Some(test) = index.map(|index| &mut self.tests[index]) {
            test.section = test.section.max(section.unwrap_or_default());
            test.take(number, line);
        }
        if section == Some(Section::Table) {
            // Whatever named a program since this test began was not the next test's command.
            self.echoed_program = None;
        }
    }

    /// A failure is that of the latest unfinished test on its host. If no test can have it, one died before it printed
    /// anything.
    fn note(&mut self, number: usize, interruption: Interruption) {
        let mut index = self.tests.len().checked_sub(1);
        if let Interruption::Failure { host, .. } = interruption {
            let could_fail = |test: &LoggedTest| {
                test.section != Section::Footer
                    && (test.ranks.is_empty() || test.ranks.iter().any(|rank| rank.host == host))
            };
            let mut recent = self.tests.iter().enumerate().rev().take(MAX_CONCURRENT_TESTS);
            let own = recent.find(|(_, test)| could_fail(test)).map(|(index, _)| index);
            index = own.or(index.filter(|&last| self.tests[last].check_failed != Some(false)));
            if index.is_none() {
                self.start(number, String::new());
                index = Some(self.tests.len() - 1);
            }
        }
        if let Some(index) = index {
            self.tests[index].note(interruption);
        }
    }

    fn start(&mut self, first_line: usize, prefix: String) {
        let echoed_program = self.echoed_program.take();
        self.tests.push(LoggedTest { first_line, prefix, echoed_program, ..LoggedTest::default() });
    }

    /// The unfinished test with this prefix. Failing that the latest, since some prefixes never repeat.
    fn current(&self, prefix: &str) -> Option<usize> {
        let mut recent = self.tests.iter().enumerate().rev().take(MAX_CONCURRENT_TESTS);
        let own = recent
            .find(|(_, test)| test.prefix == prefix)
            .filter(|(_, test)| test.section != Section::Footer);
        own.map(|(index, _)| index).or(self.tests.len().checked_sub(1))
    }
}

impl Section {
    fn of(line: &LogLine) -> Option<Self> {
        match line {
            LogLine::Release { .. } | LogLine::Collbench { .. } => Some(Self::Release),
            LogLine::Starting(_) => Some(Self::Starting),
            LogLine::Options { .. } => Some(Self::Options),
            LogLine::Rank(_) => Some(Self::Ranks),
            LogLine::Placements { .. } | LogLine::Header(_) => Some(Self::Table),
            _ => None,
        }
    }
}

impl LoggedTest {
    /// Only NCCL's own variables are kept, since others may hold secrets.
    pub fn add_setting(&mut self, name: &str, value: &str) {
        if name.starts_with("NCCL_") || name.starts_with("RCCL_") {
            self.settings.insert(name.to_owned(), value.to_owned());
        }
    }

    fn has_passed(&self, section: Section, line: &LogLine) -> bool {
        match line {
            _ if self.failure.is_some() && section < Section::Table && self.section == Section::Nothing => {
                true
            }
            // The first layout lets each rank print its own line, which may come after the header.
            LogLine::Rank(rank) if self.section == Section::Table && self.rows.is_empty() => {
                self.ranks.iter().any(|known| known.rank == rank.rank)
            }
            LogLine::Rank(rank) if self.section == Section::Ranks => rank.rank == 0,
            _ => self.section > section || (self.section == section && section != Section::Table),
        }
    }

    fn take(&mut self, number: usize, line: LogLine) {
        let owned = |fields: Vec<&str>| fields.into_iter().map(str::to_owned).collect::<Vec<_>>();
        match line {
            LogLine::Release { tests, nccl } => {
                self.versions.insert("nccl_tests", tests.to_owned());
                self.versions.extend(nccl.map(|version| ("nccl", version.to_string())));
            }
            LogLine::Starting(program) => self.program = Some(program.to_owned()),
            LogLine::Concluded(program) => _ = self.program.get_or_insert_with(|| program.to_owned()),
            LogLine::Options { ranks_per_process, aggregate, graph, sizes } => {
                self.ranks_per_process = ranks_per_process;
                (self.aggregate, self.graph, self.sizes) = (Some(aggregate), graph, sizes);
            }
            LogLine::MaxBytes(bytes) => self.sizes.iter_mut().for_each(|sizes| sizes.max_bytes = bytes),
            LogLine::Rank(rank) => self.ranks.push(rank),
            LogLine::Placements { in_place_only } => self.in_place_only = in_place_only,
            LogLine::Header(header) => self.header = Some(header),
            LogLine::Row(fields) if self.section == Section::Table => self.rows.push((number, owned(fields))),
            // A script may print a row again as its summary.
            LogLine::Row(fields)
                if self.rows.iter().rev().take(MAX_SUMMARISED_ROWS).all(|(_, row)| *row != fields) =>
            {
                self.stray_rows.push(number);
            }
            LogLine::Figures(figures) => {
                if let Some((header, (_, fields))) = self.header.as_ref().zip(self.rows.last_mut())
                    && !header.is_complete(fields)
                {
                    fields.extend(owned(figures));
                }
            }
            LogLine::Footer { failed } => (self.section, self.check_failed) = (Section::Footer, Some(failed)),
            LogLine::Collbench { version, engine, backend } => {
                self.versions.insert("collbench", version.to_owned());
                self.engine = Some((engine, backend));
            }
            LogLine::Version(name, version) => self.note(Interruption::Version(name, version)),
            LogLine::Row(_) | LogLine::Command(_) => {}
        }
    }

    fn note(&mut self, interruption: Interruption) {
        match interruption {
            _ if self.section == Section::Footer => {}
            Interruption::Setting { name, value } => self.add_setting(name, value),
            Interruption::Version(name, version) => drop(self.versions.insert(name, version.to_owned())),
            Interruption::Failure { status, host, message } => {
                let colon = if host.is_empty() { "" } else { ": " };
                self.failure.get_or_insert_with(|| (status, format!("{host}{colon}{message}")));
            }
            Interruption::Communicator { ranks, nodes } => drop(self.nccl_nodes.insert(ranks, nodes)),
            Interruption::Network(name) => self.network = Some(name.into()),
            Interruption::Other => {}
        }
    }
}

/// Open MPI puts its tag, such as `[1,0]<stdout>:`, before every write, even in the middle of a line.
fn split_at_tags(text: &str) -> impl Iterator<Item = &str> {
    let starts = text.match_indices("]<std").filter_map(|(end, _)| text[..end].rfind('[')).skip(1);
    let mut from = 0;
    starts.chain([text.len()]).map(move |to| &text[std::mem::replace(&mut from, to)..to])
}

/// A test that is killed leaves its line open, and the next test's first line goes on from there.
fn split_at_next_test(text: &str) -> impl Iterator<Item = &str> {
    let is_after_row = |&at: &usize| at > 0 && matches!(line::parse(&text[..at]), Some((_, LogLine::Row(_))));
    let (row, rest) = text.split_at(text.find("# ").filter(is_after_row).unwrap_or(0));
    [row, rest].into_iter().filter(|piece| !piece.is_empty())
}

fn without_colours(text: &str) -> Cow<'_, str> {
    let Some((start, rest)) = text.split_once("\x1b[") else { return text.into() };
    let after_code = |part| str::split_once(part, char::is_alphabetic).map_or("", |(_, rest)| rest);
    [start].into_iter().chain(rest.split("\x1b[").map(after_code)).collect()
}
