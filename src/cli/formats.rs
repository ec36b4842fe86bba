//! Tables as CSV, as Markdown and as JUnit XML. Users' text stays text in each.

use collbench_analysis::sizes::SizeRange;
use collbench_core::{Error, Result, table};
use collbench_run::text_field;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::print;

#[derive(clap::Args)]
pub struct FormatFlags {
    /// Print the result in this form instead of text
    #[arg(long, value_name = "FORMAT")]
    format: Option<Format>,
    /// Judge only these sizes: 1M..1G, 64M.., ..1M or 1G
    #[arg(long, value_name = "RANGE")]
    pub sizes: Option<SizeRange>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// A line for each cell, for a spreadsheet
    Csv,
    /// The findings, for a ticket
    #[value(alias = "md")]
    Markdown,
    /// The findings as test cases, for CI
    Junit,
}

impl FormatFlags {
    pub fn format(&self, as_json: bool) -> Result<Option<Format>> {
        match self.format {
            Some(_) if as_json => Err(Error::invalid("--format", "it cannot go with --json")),
            format => Ok(format),
        }
    }
}

pub struct Table {
    pub title: String,
    pub headings: Vec<&'static str>,
    pub lines: Vec<Line>,
}

pub struct Line {
    /// A line with an outcome is a test case.
    pub outcome: Option<Outcome>,
    pub fields: Vec<String>,
}

#[derive(Clone, Copy)]
pub enum Outcome {
    Passed,
    Failed,
    NotJudged,
}

/// What a command found.
pub struct Document {
    /// Names the test cases' class.
    pub command: &'static str,
    pub headline: String,
    /// Each with the number of leading fields that name a line.
    pub tables: Vec<(Table, usize)>,
    pub notes: Vec<String>,
}

impl Table {
    pub fn new<F: Into<Vec<String>>>(
        title: impl Into<String>,
        headings: &[&'static str],
        lines: impl IntoIterator<Item = (Option<Outcome>, F)>,
    ) -> Self {
        let lines = lines.into_iter().map(|(outcome, fields)| Line { outcome, fields: fields.into() });
        Self { title: title.into(), headings: headings.into(), lines: lines.collect() }
    }

    pub fn print_csv(&self) -> Result<()> {
        let field = |text: &String| {
            if text.parse().is_ok_and(f64::is_finite) { text.clone() } else { text_field(text) }
        };
        let mut out = Vec::new();
        table::write_line(&mut out, &self.headings)?;
        self.lines.iter().try_for_each(|line| table::write_line(&mut out, line.fields.iter().map(field)))?;
        print(String::from_utf8_lossy(&out).trim_end_matches('\n'))
    }

    fn markdown(&self) -> String {
        let row = |fields: Vec<String>| format!("| {} |\n", fields.join(" | "));
        let lines =
            self.lines.iter().map(|line| row(line.fields.iter().map(|it| markdown_text(it)).collect()));
        format!(
            "### {}\n\n{}{}{}",
            markdown_text(&self.title),
            row(self.headings.iter().map(|it| markdown_text(it)).collect()),
            row(vec!["---".into(); self.headings.len()]),
            String::from_iter(lines)
        )
    }

    fn suite(&self, command: &str, naming_fields: usize) -> TestSuite {
        let case = |Line { outcome, fields }: &Line| {
            let details =
                self.headings.iter().zip(fields).skip(naming_fields).filter(|(_, field)| !field.is_empty());
            let details =
                Vec::from_iter(details.map(|(heading, field)| format!("{heading}: {field}"))).join("; ");
            let name = fields[..naming_fields].join(", ");
            let mut status = match (*outcome)? {
                Outcome::Passed => TestCaseStatus::success(),
                Outcome::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
                Outcome::NotJudged => TestCaseStatus::skipped(),
            };
            status.set_message(xml_text(if details.is_empty() { &name } else { &details }));
            let mut case = TestCase::new(xml_text(&name), status);
            case.set_classname(format!("collbench.{command}.{}", self.title))
                .set_system_out(xml_text(&details));
            Some(case)
        };
        let mut suite = TestSuite::new(&self.title);
        suite.add_test_cases(self.lines.iter().filter_map(case));
        suite
    }
}

impl Document {
    pub fn print_markdown(&self) -> Result<()> {
        let tables = self.tables.iter().filter(|(table, _)| !table.lines.is_empty());
        let notes = String::from_iter(self.notes.iter().map(|note| format!("- {}\n", markdown_text(note))));
        let headline = format!("**{}**\n", markdown_text(&self.headline));
        let parts = [headline].into_iter().chain(tables.map(|(table, _)| table.markdown())).chain([notes]);
        print(Vec::from_iter(parts).join("\n").trim_end())
    }

    pub fn print_junit(&self) -> Result<()> {
        let suites =
            self.tables.iter().map(|(table, naming_fields)| table.suite(self.command, *naming_fields));
        let mut report = Report::new(format!("collbench {}", self.command));
        report.add_test_suites(suites.filter(|suite| suite.tests > 0));
        print(report.to_string().map_err(|cause| Error::failed("encoding JUnit XML", cause))?.trim_end())
    }
}

/// On one line, with a backslash before whatever could be markup. An underscore inside a word is none, and stays as it
/// is for the sake of URLs.
fn markdown_text(text: &str) -> String {
    let characters = Vec::from_iter(text.replace(['\r', '\n'], " ").chars());
    let is_in_word = |at: usize| {
        [at.wrapping_sub(1), at + 1]
            .iter()
            .all(|&at| characters.get(at).is_some_and(|it| it.is_alphanumeric()))
    };
    let escape = |(at, &character): (usize, &char)| {
        let is_markup = "\\`*[]<>|&~#$".contains(character) || character == '_' && !is_in_word(at);
        is_markup.then_some('\\').into_iter().chain([character])
    };
    characters.iter().enumerate().flat_map(escape).collect()
}

/// XML 1.0 cannot hold these two characters, even escaped.
fn xml_text(text: &str) -> String {
    text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
