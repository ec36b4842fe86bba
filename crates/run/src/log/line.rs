//! What one line of a log says, behind whatever a launcher put before it.

use std::collections::HashSet;
use std::str::FromStr;

use collbench_core::collective::{Backend, DataType};
use collbench_core::settings::version::Version;

use super::columns::LogColumns;
use super::deaths;
use super::sizes::{SizeRange, SizeStep};
use crate::{Engine, Status};

/// A line's meaning.
pub enum LogLine<'a> {
    /// `# nccl-tests version 2.19.6 nccl-headers=22803 nccl-library=23207`
    Release {
        tests: &'a str,
        nccl: Option<Version>,
    },
    /// `# Collective test starting: all_reduce_perf`
    Starting(&'a str),
    /// `# Collective test concluded: all_reduce_perf`
    Concluded(&'a str),
    /// `# nThread 1 nGpus 8 … agg iters: 1 validation: 1 graph: 0`
    Options {
        ranks_per_process: Option<u32>,
        aggregate: u32,
        graph: bool,
        sizes: Option<SizeRange>,
    },
    /// `# Reducing maxBytes to 25769803776 due to memory limitation`
    MaxBytes(u64),
    Rank(RankLine),
    /// The line that says `out-of-place`, `in-place` or both.
    Placements {
        in_place_only: bool,
    },
    Header(LogColumns),
    /// A row of the table, or its start.
    Row(Vec<&'a str>),
    /// Figures with no size before them: the rest of a row that another line cut.
    Figures(Vec<&'a str>),
    /// `# Out of bounds values : 0 OK`
    Footer {
        failed: bool,
    },
    /// `# collbench 0.1.0 engine=native backend=cpu`, with which `collbench perf` starts.
    Collbench {
        version: &'a str,
        engine: Engine,
        backend: Backend,
    },
    Version(&'static str, &'a str),
    /// A command, as a script echoes it.
    Command(&'a str),
}

/// `#  Rank  0 Group  0 Pid 4100 on node1 device  0 [0000:18:00] NVIDIA H100 80GB HBM3`
#[derive(Clone)]
pub struct RankLine {
    pub rank: u32,
    pub group: u32,
    pub host: String,
    pub ordinal: u32,
    pub bus: String,
    pub model: String,
}

/// Text from NCCL or from an error handler, which can land in the middle of a row.
pub enum Interruption<'a> {
    Setting {
        name: &'a str,
        value: &'a str,
    },
    Version(&'static str, &'a str),
    /// Such as `IB` or `Socket`.
    Network(&'a str),
    Failure {
        status: Status,
        host: &'a str,
        message: &'a str,
    },
    /// A communicator's size as NCCL counts it, for which an NVLink domain is one node.
    Communicator {
        ranks: u32,
        nodes: u32,
    },
    Other,
}

/// The line's meaning, and the words before it, which tell apart jobs that write at the same time.
pub fn parse(text: &str) -> Option<(String, LogLine<'_>)> {
    let comment = text.split_once('#').and_then(|(prefix, rest)| Some((prefix, comment(rest)?)));
    let (prefix, line) = comment
        .or_else(|| unmarked_comment(text))
        .or_else(|| row(text))
        .or_else(|| Some(("", remark(text)?)))?;
    let is_clock_time = |word: &&str| word.matches(':').count() >= 2;
    Some((prefix.split_whitespace().filter(|word| !is_clock_time(word)).collect(), line))
}

/// A row of the table that has no prefix, and that nothing has cut. Most lines are, so they are spared all other searches.
pub fn plain_row(text: &str) -> Option<LogLine<'_>> {
    let is_plain =
        |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'z' | b' ' | b'.' | b'-' | b'+' | b'N' | b'/' | b'A');
    let (prefix, line) = Some(text).filter(|text| text.bytes().all(is_plain)).and_then(row)?;
    prefix.trim().is_empty().then_some(line)
}

/// The first layout has no `#` before its options and its footer, and a web page may have lost every one.
fn unmarked_comment(text: &str) -> Option<(&str, LogLine<'_>)> {
    const FIRST_WORDS: [&str; 9] =
        ["nccl-tests", "Collective", "nThread", "Reducing", "Out", "Rank", "size", "bytes", "in-place"];
    if FIRST_WORDS.contains(&text.split_whitespace().next()?) {
        // Any sentence may mention a placement.
        let is_sound =
            |line: &LogLine| !matches!(line, LogLine::Placements { .. }) || text.trim() == "in-place";
        return Some(("", comment(text).filter(is_sound)?));
    }
    let (prefix, rest) = text.split_at(text.find("nThread ").or_else(|| text.find("Out of bounds values"))?);
    Some((prefix, comment(rest)?))
}

fn comment(text: &str) -> Option<LogLine<'_>> {
    // Releases differ in where they put colons.
    let words = text.split_whitespace().map(|word| word.trim_end_matches(':'));
    let words: Vec<&str> = words.filter(|word| !word.is_empty()).collect();
    let value = |name| Some(words.iter().find_map(|word| strip_prefix(word, name))?.trim());
    if let Some(rank) = rank(&words) {
        Some(LogLine::Rank(rank))
    } else if let Some([tests, ..]) = after(&words, &["nccl-tests", "version"]) {
        let code = value("nccl-library=").and_then(|code| code.parse().ok()).filter(|&code| code > 0);
        Some(LogLine::Release { tests, nccl: code.map(Version::from_code) })
    } else if let Some([program, ..]) = after(&words, &["Collective", "test", "starting"]) {
        Some(LogLine::Starting(program))
    } else if let Some([program, ..]) = after(&words, &["Collective", "test", "concluded"]) {
        Some(LogLine::Concluded(program))
    } else if let Some([count, ..]) = after(&words, &["Out", "of", "bounds", "values"]) {
        Some(LogLine::Footer { failed: *count != "0" })
    } else if let Some([version, ..]) = after(&words, &["collbench"]) {
        let (engine, backend) = (value("engine=")?.parse().ok()?, value("backend=")?.parse().ok()?);
        Some(LogLine::Collbench { version, engine, backend })
    } else if after(&words, &["nThread"]).is_some() {
        let [threads, gpus] = ["nThread", "nGpus"].map(|name| number_after::<u32>(&words, &[name]));
        let ranks_per_process = threads.zip(gpus).and_then(|(threads, gpus)| threads.checked_mul(gpus));
        let aggregate = number_after(&words, &["agg", "iters"]).unwrap_or(1);
        let graph = number_after::<u32>(&words, &["graph"]).is_some_and(|runs| runs > 0);
        Some(LogLine::Options { ranks_per_process, aggregate, graph, sizes: sizes(&words) })
    } else if let Some(bytes) = number_after(&words, &["Reducing", "maxBytes", "to"]) {
        Some(LogLine::MaxBytes(bytes))
    } else if after(&words, &["out-of-place"]).is_some() || after(&words, &["in-place"]).is_some() {
        Some(LogLine::Placements { in_place_only: after(&words, &["out-of-place"]).is_none() })
    } else {
        LogColumns::parse(&words).map(LogLine::Header)
    }
}

fn sizes(words: &[&str]) -> Option<SizeRange> {
    Some(SizeRange {
        min_bytes: number_after(words, &["minBytes"])?,
        max_bytes: number_after(words, &["maxBytes"])?,
        step: SizeStep::parse(after(words, &["step"])?.first()?)?,
    })
}

fn rank(words: &[&str]) -> Option<RankLine> {
    let [host, _device, ordinal, bus, model @ ..] = after(words, &["on"])? else { return None };
    Some(RankLine {
        rank: number_after(words, &["Rank"])?,
        group: number_after(words, &["Group"]).unwrap_or(0),
        host: (*host).to_owned(),
        ordinal: ordinal.parse().ok()?,
        bus: (*bus).to_owned(),
        model: model.join(" "),
    })
}

/// A row starts with two whole numbers and a data type. A line with a type and figures is a row too, so that damage
/// to its start gets a warning.
fn row(text: &str) -> Option<(&str, LogLine<'_>)> {
    let words: Vec<&str> = text.split_whitespace().collect();
    let is_type = |word: &&str| word.starts_with(char::is_alphabetic) && word.parse::<DataType>().is_ok();
    let sound = words.windows(3).enumerate().find_map(|(index, three)| {
        // A size that fills its column touches the prefix.
        let size = three[0].rsplit([':', ']', '|', '>']).next()?;
        let is_row = is_whole(size) && is_whole(three[1]) && three[2].starts_with(char::is_alphabetic);
        (is_row && (is_type(&three[2]) || has_figures(&words[index + 3..]))).then_some((index, size))
    });
    let (start, size) = sound.or_else(|| {
        let figures_at = words.windows(3).position(has_figures)?;
        let start = words[..figures_at].iter().rposition(is_type)?.saturating_sub(2);
        (!words[start].starts_with('#')).then_some((start, words[start]))
    })?;
    let prefix = &text[..size.as_ptr().addr() - text.as_ptr().addr()];
    let fields = [size].into_iter().chain(words[start + 1..].iter().copied());
    // Somebody has commented such a row out.
    (!prefix.trim_end().ends_with('#')).then(|| (prefix, LogLine::Row(fields.collect())))
}

fn remark(text: &str) -> Option<LogLine<'_>> {
    let words: Vec<&str> = text.split_whitespace().collect();
    if let Some((name, version)) = version(text) {
        return Some(LogLine::Version(name, version));
    }
    if let Some(program) = words.iter().find(|word| word.to_ascii_lowercase().contains("_perf")) {
        return Some(LogLine::Command(program));
    }
    let figures = &words[words.iter().position(|word| is_figure(word))?..];
    (figures.len() >= 4 && has_figures(&figures[..3])).then(|| LogLine::Figures(figures.to_vec()))
}

/// `NCCL version 2.32.7+cuda13.5`, `RCCL version : 2.27.7-develop:29e1567` or `rccl-tests: Version HEAD:e1b8a3a`
fn version(text: &str) -> Option<(&'static str, &str)> {
    let lower = text.to_ascii_lowercase();
    let markers = [("nccl", "nccl version"), ("rccl", "rccl version"), ("rccl_tests", "rccl-tests: version")];
    let (name, start) =
        markers.iter().find_map(|(name, marker)| Some((*name, lower.find(marker)? + marker.len())))?;
    let word = text[start..].trim_start_matches([' ', ':']).split_whitespace().next()?;
    let number = word.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
    if name == "rccl_tests" { Some((name, word)) } else { number.contains('.').then_some((name, number)) }
}

/// Splits a line into what nccl-tests printed and what interrupted it. An interruption starts with a host's
/// name or a time stamp in brackets, with no space before it.
pub fn split_interruption<'a>(text: &'a str, hosts: &HashSet<String>) -> (&'a str, Option<Interruption<'a>>) {
    if let Some((host, message)) = deaths::parse(text) {
        return ("", Some(Interruption::Failure { status: Status::Failed, host, message }));
    }
    let Some((head, mut interruption)) = debug_message(text).or_else(|| failure(text)) else {
        return (text, None);
    };
    let last_word = head.trim_end_matches(|c: char| !c.is_whitespace()).len();
    let host = head[last_word..].char_indices().find(|(at, _)| hosts.contains(&head[last_word + at..]));
    let (own, name) = head.split_at(last_word + host.map_or(0, |(at, _)| at));
    if let Interruption::Failure { host, .. } = &mut interruption {
        // A line that repeats the failure for its callers starts `.. HOST pid 9:`.
        *host = own.strip_suffix(" pid ").and_then(|start| start.rsplit(' ').next()).unwrap_or(name);
    }
    let before_stamp = own.trim_end().strip_suffix(']').and_then(|rest| rest.rsplit_once('['));
    (before_stamp.map_or(own, |(own, _)| own), Some(interruption))
}

/// `HOST:PID:THREAD [DEVICE] NCCL INFO MESSAGE`, as the text up to the end of HOST, and the meaning.
fn debug_message(text: &str) -> Option<(&str, Interruption<'_>)> {
    let markers = ["NCCL INFO", "NCCL WARN", "NCCL TRACE"];
    let (head, message) = text.split_once(markers.into_iter().find(|marker| text.contains(marker))?)?;
    let head = head.rsplit_once(" [").and_then(|(head, _)| head.rsplitn(3, ':').nth(2)).unwrap_or_default();
    let interruption = if let Some((name, value)) = message.split_once(" set by environment to") {
        Interruption::Setting { name: name.trim(), value: value.trim().trim_end_matches('.') }
    } else if let Some(name) = message.trim().strip_prefix("Using network ") {
        Interruption::Network(name)
    } else if let Some(communicator) = communicator(message) {
        communicator
    } else {
        version(message).map_or(Interruption::Other, |(name, number)| Interruption::Version(name, number))
    };
    Some((head, interruption))
}

/// `comm 0x48db1ff0 rank 2 nRanks 4 nNodes 1 localRanks 4`
fn communicator(message: &str) -> Option<Interruption<'_>> {
    let words = Vec::from_iter(message[message.find("nRanks ")?..].split_whitespace());
    Some(Interruption::Communicator {
        ranks: number_after(&words, &["nRanks"])?,
        nodes: number_after(&words, &["nNodes"])?,
    })
}

/// `HOST: Test NCCL failure common.cu:1102 'unhandled system error'` or `HOST: Test timeout (60s) common.cu:250`
fn failure(text: &str) -> Option<(&str, Interruption<'_>)> {
    let at = text.find(": Test ")?;
    let message = text[at + 2..].trim();
    let status = match message.split_whitespace().collect::<Vec<_>>()[..] {
        [_, "timeout", ..] => Status::Timeout,
        [_, "failure", ..] | [_, _, "failure", ..] => Status::Failed,
        _ => return None,
    };
    Some((&text[..at], Interruption::Failure { status, host: "", message }))
}

/// The words that follow `phrase`.
fn after<'a, 'b>(words: &'b [&'a str], phrase: &[&str]) -> Option<&'b [&'a str]> {
    let is_phrase = |window: &[&str]| window.iter().zip(phrase).all(|(a, b)| a.eq_ignore_ascii_case(b));
    Some(&words[words.windows(phrase.len()).position(is_phrase)? + phrase.len()..])
}

fn number_after<T: FromStr>(words: &[&str], phrase: &[&str]) -> Option<T> {
    after(words, phrase)?.first()?.parse().ok()
}

fn strip_prefix<'a>(word: &'a str, prefix: &str) -> Option<&'a str> {
    word.split_at_checked(prefix.len())
        .filter(|(start, _)| start.eq_ignore_ascii_case(prefix))
        .map(|(_, rest)| rest)
}

fn is_whole(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_figure(word: &str) -> bool {
    word.parse::<f64>().is_ok()
}

/// Whether a time and two bandwidths could be among the words.
fn has_figures(words: &[&str]) -> bool {
    words.windows(3).any(|three| three.iter().all(|word| is_figure(word)))
}
