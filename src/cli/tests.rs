//! The commands in help texts and in the manual parse, and no configuration file causes a panic.

use clap::{CommandFactory, Parser};
use collbench_core::settings::Settings;

use super::{Arguments, Command, with_whole_examples};

/// How many of the lines start with `collbench`. Each must parse.
fn check_calls(text: &str) -> usize {
    let text = text.replace("\\\n", "");
    let calls = Vec::from_iter(text.lines().filter(|line| line.trim_start().starts_with("collbench ")));
    for call in &calls {
        let words = call.split_whitespace().take_while(|word| !["#", "&&", "|", ">"].contains(word));
        if let Err(refusal) = Arguments::try_parse_from(words) {
            panic!("{call}: {refusal}");
        }
    }
    calls.len()
}

fn check_examples(command: &clap::Command) {
    let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    assert!(check_calls(&help) > 0, "`{}` has no example", command.get_name());
    let shown = command.clone().term_width(60).render_help().to_string();
    assert!(shown.contains("Usage: ") && shown.trim_end().ends_with(&help), "{shown}");
    command.get_subcommands().for_each(check_examples);
}

#[test]
fn every_help_text_has_examples_that_parse_and_stay_whole_in_a_narrow_window() {
    check_examples(&with_whole_examples(Arguments::command()));
}

#[test]
fn the_commands_in_the_manual_parse() {
    let pages = std::fs::read_dir("docs").unwrap().map(|entry| entry.unwrap().path());
    let mut calls = 0;
    for page in pages.filter(|path| path.extension().is_some_and(|end| end == "md")) {
        let text = std::fs::read_to_string(page).unwrap();
        let scripts = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
        calls += scripts.map(check_calls).sum::<usize>();
    }
    assert!(calls > 20, "{calls}");
}

#[test]
fn fuzz_config() {
    let seed = br#"ranks = 4
virtual-nodes = 2
collectives = ["allreduce", "all_gather"]
sizes = "1K..1M:x4, 3M"
algorithms = ["auto", "ring"]
channels = [1, 2]
roots = "all"
cell-time = "5ms"
alltoallv-skew = 0.5
slow-link = "0:1"
tune = true
tolerance = 3
label = { team = "net" }
"#;
    let groups = br#"split = ["pairs", "div:2", "mod:4"]
rounds = "all"
min-busbw = ["40", "pairs=37.5"]
overlap = "gemm:8Kx64x4096"
transport = "fabric"
buffers = "plain,registered"
"#;
    collbench_testing::fuzz::run_on_file(&[seed, groups], |path| {
        let arguments = Arguments::parse_from(["collbench", "sweep", "--config", path.to_str().unwrap()]);
        let Command::Sweep(flags) = arguments.command else { unreachable!("the command is `sweep`") };
        let outcome = flags.read(&Settings::default());
        // A seed that is refused would lead the fuzzer nowhere.
        if [&seed[..], groups].contains(&&std::fs::read(path).unwrap()[..]) {
            assert_eq!(outcome.err(), None);
        }
    });
}

#[test]
fn times_ignore_case() {
    let times_ms = ["200MS", " 2M"].map(|text| super::values::duration(text).unwrap().as_millis());
    assert_eq!(times_ms, [200, 120_000]);
}

#[test]
fn the_short_help_of_sweep_has_a_dozen_flags_and_the_long_one_all() {
    let flags = |help: &str| {
        let text = Arguments::try_parse_from(["collbench", "sweep", help]).err().unwrap().to_string();
        let names = text.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next());
        Vec::from_iter(names.filter(|&name| name != "json").map(String::from))
    };
    let (short, long) = (flags("-h"), flags("--help"));
    assert!(short.len() == 12 && short.contains(&"tune".into()), "{short:?}");
    assert_eq!(long.len(), Arguments::command().find_subcommand("sweep").unwrap().get_arguments().count());
}
