//! The JSON of nccl-tests' `-J`, which `collbench perf` writes too, and of rccl-tests' `-Z json`. Each becomes the test that
//! its log would have shown.

use std::collections::BTreeMap;

use collbench_core::collective::{Collective, DataType};
use collbench_core::settings::version::Version;
use serde_json::{Deserializer, Value};

use super::columns::LogColumns;
use super::identify;
use super::line::RankLine;
use super::scan::LoggedTest;
use super::sizes::{SizeRange, SizeStep};
use crate::Status;

/// The `-g` and `-t` of one process. A larger product is damage.
const MAX_RANKS_PER_PROCESS: u32 = 1024;

/// `None` if the text is not JSON. Other programs' JSON has no tests. The error is the cause.
pub fn tests(text: &str) -> Option<Result<Vec<LoggedTest>, String>> {
    // A launcher's prefix may start with a bracket too.
    if !text.trim_start().trim_start_matches('[').trim_start().starts_with('{') {
        return None;
    }
    let (mut values, mut damage) = (Vec::new(), None);
    for value in Deserializer::from_str(text).into_iter() {
        match value {
            Ok(Value::Array(objects)) => values.extend(objects),
            Ok(object) => values.push(object),
            Err(cause) => damage = Some(cause),
        }
    }
    let is_document = |value: &&Value| value["args"].is_array() && value["nccl_version"].is_number();
    if let Some(cause) = &damage {
        values.extend(before_cut(text).filter(|it| cause.is_eof() && values.is_empty() && is_document(&it)));
        if values.is_empty() {
            let is_ours = ["\"start_time\"", "\"busBw\""].iter().any(|key| text.contains(key));
            return is_ours.then(|| Err(format!("its JSON is cut or damaged: {cause}")));
        }
    }
    let mut tests = Vec::from_iter(values.iter().filter(is_document).map(of_nccl_tests));
    tests.extend(of_rccl_tests(&values));
    if let Some((test, cause)) = tests.last_mut().zip(damage) {
        test.check_failed = None;
        test.failure = Some((Status::Failed, format!("its JSON is cut or damaged: {cause}")));
    }
    Some(Ok(tests))
}

/// What a test that was killed had written of nccl-tests' document: up to its last whole result, or else its devices.
fn before_cut(text: &str) -> Option<Value> {
    let after_result = text.rfind("\"experiment_name\"").and_then(|at| Some(at + text[at..].find('}')? + 1));
    let cuts = [
        (after_result, "]}"),
        (text.rfind(",\"actual_iterations\""), "}]}"),
        (text.find(",\"results\""), "}"),
        (Some(text.len()), "}"),
    ];
    cuts.into_iter().find_map(|(end, closing)| serde_json::from_str(&[&text[..end?], closing].concat()).ok())
}

fn of_nccl_tests(document: &Value) -> LoggedTest {
    let (config, ours) = (&document["config"], &document["collbench"]);
    let (results, check) = (items(&document["results"]), &document["out_of_bounds"]["count"]);
    let mut test = LoggedTest {
        first_line: 1,
        program: program(document),
        engine: field(&ours["engine"]).parse().ok().zip(field(&ours["backend"]).parse().ok()),
        aggregate: number(&config["aggregated_iterations"]),
        graph: number(&config["graph"]).is_some_and(|launches| launches > 0),
        ranks_per_process: product(&config["nthreads"], &config["ngpus"]),
        // A whole document lacks no size, and does not say if memory ended the test before `maximum_bytes`.
        sizes: sizes(config).filter(|_| check.is_null()),
        check_failed: check.as_u64().map(|count| count > 0),
        ..LoggedTest::default()
    };
    test.ranks = ranks(items(&config["devices"]), test.ranks_per_process);
    let code = number(&document["nccl_version"]).filter(|&code| code > 0);
    test.versions.extend(code.map(|code| ("nccl", Version::from_code(code).to_string())));
    test.versions.extend(ours["version"].as_str().map(|version| ("collbench", version.into())));
    for (name, value) in items(&document["env"]).iter().filter_map(|it| it.as_str()?.split_once('=')) {
        test.add_setting(name, value);
    }
    let error = items(&document["errors"]).iter().filter_map(Value::as_str).find(|it| !it.trim().is_empty());
    test.failure = error.filter(|_| check.is_null()).map(|error| (Status::Failed, error.into()));

    let has = |half, key| results.iter().any(|result| !result[half][key].is_null());
    let time =
        if has("out_of_place", "cpu_time") || has("in_place", "cpu_time") { "cputime" } else { "time" };
    test.in_place_only = has("in_place", "bus_bw") && !has("out_of_place", "bus_bw");
    let halves = &["out_of_place", "in_place"][usize::from(test.in_place_only)..];
    test.header = header(time, halves.len());
    for result in results.iter().filter(|result| !result["root"].is_null()) {
        let start = ["size", "count", "type", "redop", "root"].map(|key| field(&result[key]));
        let timed = halves.iter().map(|half| &result[half]).take_while(|half| half.is_object());
        let figures =
            timed.flat_map(|half| ["time", "alg_bw", "bus_bw", "nwrong"].map(|key| field(&half[key])));
        test.rows.push((1, start.into_iter().chain(figures).collect()));
    }
    test
}

/// `all_reduce_perf`, or the collective after `collbench perf`. `None` for a program that was renamed.
fn program(document: &Value) -> Option<String> {
    let mut arguments = items(&document["args"]).iter().filter_map(Value::as_str);
    let own = arguments.next()?.rsplit('/').next().filter(|name| name.contains("_perf"));
    own.or_else(|| arguments.find(|word| word.trim_end_matches("_perf").parse::<Collective>().is_ok()))
        .map(String::from)
}

fn sizes(config: &Value) -> Option<SizeRange> {
    let factor = config["step_factor"].as_u64().filter(|&factor| factor > 1).map(SizeStep::Factor);
    Some(SizeRange {
        min_bytes: config["minimum_bytes"].as_u64()?,
        max_bytes: config["maximum_bytes"].as_u64()?,
        step: factor.or(config["step_bytes"].as_u64().filter(|&bytes| bytes > 0).map(SizeStep::Bytes))?,
    })
}

/// nccl-tests lists only the first rank of each process. The others have the next GPUs.
fn ranks(devices: &[Value], ranks_per_process: Option<u32>) -> Vec<RankLine> {
    let each = ranks_per_process.filter(|each| (1..=MAX_RANKS_PER_PROCESS).contains(each)).unwrap_or(1);
    let has_only_first = devices.iter().all(|it| number(&it["rank"]).is_some_and(|rank| rank % each == 0));
    let rank = |device: &Value, offset: u32| {
        Some(RankLine {
            rank: number(&device["rank"])?.checked_add(offset)?,
            group: number(&device["group"]).unwrap_or(0),
            host: device["hostname"].as_str()?.into(),
            ordinal: number(&device["device"])?.checked_add(offset)?,
            bus: field(&device["device_hex"]),
            model: device["device_info"].as_str().unwrap_or_default().trim().into(),
        })
    };
    let offsets = 0..if has_only_first { each } else { 1 };
    devices.iter().flat_map(|device| offsets.clone().filter_map(move |offset| rank(device, offset))).collect()
}

/// Each object is one placement of one size. They become a test for each collective, count of ranks and placement.
fn of_rccl_tests(objects: &[Value]) -> impl Iterator<Item = LoggedTest> {
    let mut tests = BTreeMap::new();
    for (object, line) in objects.iter().zip(1..).filter(|(object, _)| !object["busBw"].is_null()) {
        // Under MPI, `ranksPerNode` is the processes of a communicator, and `nodes` the number of communicators.
        let ranks = number(&object["gpus"]).or(product(&object["ranksPerNode"], &object["gpusPerRank"]));
        let (name, is_in_place) = (field(&object["name"]), object["inPlace"] == 1);
        let test = tests.entry((name.clone(), ranks, is_in_place)).or_insert_with(|| LoggedTest {
            first_line: 1,
            program: Some(name.clone()),
            ranks_per_process: number(&object["gpus"]).or(number(&object["gpusPerRank"])),
            stated_ranks: ranks.filter(|&ranks| ranks > 0),
            is_rccl: true,
            in_place_only: is_in_place,
            header: header("time", 1),
            check_failed: Some(false),
            ..LoggedTest::default()
        });
        // It gives neither the count nor the root, which is 0 by default.
        let blocks =
            identify::in_name(&name).zip(test.stated_ranks).map_or(1, |(it, ranks)| it.most_blocks(ranks));
        let width = field(&object["type"]).parse().map_or(1, DataType::bytes);
        let count = object["size"].as_u64().unwrap_or(0) / width / blocks;
        let [size, dtype, op, time, algbw, busbw] =
            ["size", "type", "redop", "time", "algBw", "busBw"].map(|key| field(&object[key]));
        let wrong = field(object.get("#wrong").unwrap_or(&object["wrong"]));
        test.rows
            .push((line, vec![size, count.to_string(), dtype, op, "0".into(), time, algbw, busbw, wrong]));
    }
    tests.into_values()
}

fn header(time: &str, halves: usize) -> Option<LogColumns> {
    let figures = [time, "algbw", "busbw", "#wrong"].repeat(halves);
    LogColumns::parse(&[&["size", "count", "type", "redop", "root"][..], &figures].concat())
}

/// As the table prints it.
fn field(value: &Value) -> String {
    match value {
        Value::Null => "N/A".into(),
        Value::String(text) => text.trim().into(),
        other => other.to_string(),
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn number(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

fn product(one: &Value, other: &Value) -> Option<u32> {
    number(one)?.checked_mul(number(other)?)
}
