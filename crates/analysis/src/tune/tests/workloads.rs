//! Workload files, and what they change.

use collbench_core::Result;
use collbench_core::collective::Collective;

use super::choices::two_regimes;
use super::{advise_with, from_rows, warns};
use crate::tune::env::choose_env;
use crate::tune::{Options, Workload};

fn read(text: &str) -> Result<Workload> {
    Workload::parse("workload.csv".as_ref(), text.into())
}

fn options(rows: &str) -> Options {
    Options {
        workload: Some(read(&format!("collective,ranks,bytes,calls\n{rows}")).unwrap()),
        ..Options::default()
    }
}

fn calls(text: &str) -> Vec<String> {
    let workload = read(text).unwrap();
    let calls = workload.calls();
    calls
        .map(|(call, count)| {
            format!("{count} {} {} {:?} {}", call.collective, call.ranks, call.nodes, call.bytes)
        })
        .collect()
}

#[test]
fn the_limit_follows_where_the_jobs_time_goes() {
    let limit = |rows| advise_with(&two_regimes(), &options(rows)).max_nchannels;
    assert_eq!(limit("allreduce,16,1024,1000000\nallreduce,16,1M,1"), Some(1));
    assert_eq!(limit("allreduce,16,1024,1000\nallreduce,16,1G,1"), Some(8));
}

#[test]
fn sends_that_the_job_never_makes_get_no_limit_of_their_own() {
    let mut all_to_all = two_regimes();
    all_to_all.iter_mut().for_each(|row| row.cell.collective = Collective::AllToAll);
    let advice = advise_with(&[two_regimes(), all_to_all].concat(), &options("allreduce,16,1G,1"));
    assert_eq!((advice.max_nchannels, advice.p2p_nchannels), (Some(8), None));
}

#[test]
fn a_size_between_two_measured_ones_takes_a_time_between_theirs() {
    let advice = advise_with(&two_regimes(), &options("allreduce,16,5M,10"));
    assert!((advice.curve[4].rules_time_us.unwrap() - 10.0 * (55.0 + 50.0)).abs() < 1e-6);
    assert!((advice.gain.rules.unwrap().speedup - 1.25).abs() < 1e-9);
}

#[test]
fn calls_that_were_not_measured_are_named_and_keep_the_default_limits() {
    let with = |calls: &str| advise_with(&two_regimes(), &options(&format!("allreduce,16,1K,1e6\n{calls}")));
    for (calls, named) in [
        ("allreduce,16,4G,1", "allreduce of 4 GiB on 16 ranks (80.75% of the bytes)"),
        ("allgather,64,1M,3", "allgather of 1 MiB on 64 ranks (0.31% of the bytes)"),
    ] {
        let advice = with(calls);
        assert!(advice.max_nchannels.is_none() && warns(&advice, named), "{:?}", advice.all_warnings());
        assert!(advice.passed_over[0].contains("it would reach calls that were not measured"));
    }
    // No limit can slow these.
    assert_eq!(with("broadcast,64,8,1e9").max_nchannels, Some(1));
    let refusal = from_rows(&Vec::from_iter(&two_regimes()), &options("allreduce,8,1M,1")).unwrap_err();
    assert!(refusal.to_string().contains("none of its calls was measured: allreduce of 1 MiB on 8 ranks"));
    assert!(refusal.to_string().ends_with("The rows are of 16 ranks on 2 nodes"), "{refusal}");
}

#[test]
fn what_could_not_be_read_is_among_the_advices_warnings() {
    let mut options = options("allreduce,16,1K,1");
    options.workload.as_mut().unwrap().warnings.push("job.log: 1 call could not be read.".into());
    assert!(warns(&advise_with(&two_regimes(), &options), "1 call could not be read"));
}

#[test]
fn a_spreadsheets_table_is_read_and_a_bad_file_is_refused_with_its_place() {
    let saved = "\u{feff}Our job\r\nCalls;Bytes;Ranks;Collective;Nodes\r\n;;;;\r\n2,5;64K;8;All_Reduce;1\r\n";
    assert_eq!(calls(saved), ["2.5 allreduce 8 Some(1) 65536"]);
    assert_eq!(calls("collective;ranks;bytes;calls\nreduce;8;1,5M;2\n"), ["2 reduce 8 None 1572864"]);
    assert_eq!(calls("collective,ranks,bytes,calls\nreduce,8,\"1,024\",2\n"), ["2 reduce 8 None 1024"]);
    for (text, cause) in [
        ("collective,ranks,bytes,calls\nreduce,8,1.07E+09,2\n", "lost digits"),
        ("collective,ranks,bytes,calls\nallreduce,8,1,-4\n", "line 2, column `calls`"),
        ("collective,ranks,bytes,calls\nalreduce,8,1,4\n", "Did you mean `allreduce`?"),
        ("collective,ranks,bytes,calls\n", "it lists no calls"),
        ("hello", "no header with the columns collective, ranks, bytes, calls"),
    ] {
        let message = read(text).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_variable_may_win_on_a_jobs_one_call_despite_a_slow_sample_but_not_by_luck() {
    let chosen = |median_us: f64, only_job_calls| {
        let row = |(env, median_us): (&str, f64)| {
            let mut row = super::machine::row(1 << 20, None, None, median_us);
            let timing = row.timing.as_mut().unwrap();
            (timing.low_us, timing.high_us) = (0.9 * median_us, 4.0 * median_us);
            row.cell.env = env.parse().unwrap();
            row
        };
        let rows = [("", 1000.0), ("A=1", median_us)].map(row);
        let options = Options { only_job_calls, ..options("allreduce,16,1M,1") };
        choose_env(&[Vec::from_iter(&rows)], &options).unwrap().env.to_string()
    };
    assert_eq!([chosen(500.0, true), chosen(800.0, true), chosen(500.0, false)], ["A=1", "", ""]);
}
