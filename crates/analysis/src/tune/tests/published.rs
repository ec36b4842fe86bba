//! The advice on sweeps that others have published.

use std::path::Path;

use collbench_run::Run;

use super::NoFiles;
use crate::tune::{Options, recommend};

/// Bus bandwidths of 8 B300s under NCCL 2.29.7, from <https://github.com/eunomia-bpf/nccl-eBPF>.
#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn on_the_corpus_b300s_the_ring_is_chosen_at_64_and_128_mib_alone() {
    let corpus = std::env::var_os("COLLBENCH_CORPUS").expect("COLLBENCH_CORPUS is not set");
    let path = Path::new(&corpus).join("jobs/public/sweeps/b300-all_reduce-choices.csv");
    let (mut table, mut sizes) =
        (String::from("engine,collective,ranks,bytes,algorithm,protocol,channels,time_us\n"), Vec::new());
    for line in std::fs::read_to_string(path).unwrap().lines().skip(1) {
        let [bytes, choice, busbw_gb_s] = Vec::from_iter(line.split(','))[..] else { panic!("{line}") };
        let setting = match choice {
            "default" => "auto,auto,auto",
            "one-channel" => "auto,auto,1",
            "ring-simple" => "ring,simple,auto",
            _ => panic!("{line}"),
        };
        let bytes: u64 = bytes.parse().unwrap();
        let time_us = bytes as f64 * 1.75 / busbw_gb_s.parse::<f64>().unwrap() / 1e3;
        table += &format!("nccl,allreduce,8,{bytes},{setting},{time_us}\n");
        sizes.push(bytes);
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("b300.csv"), table).unwrap();
    let run = Run::open(&folder.path().join("b300.csv")).unwrap();
    let advice = recommend(&[run], &Options::default(), &NoFiles).unwrap().0;

    let [rule] = Vec::from_iter(advice.forced_rules())[..] else { panic!("{:?}", advice.rules) };
    sizes.dedup();
    sizes.retain(|&bytes| rule.covers(bytes));
    assert_eq!((rule.names().join(" "), sizes), ("ring simple".into(), vec![64 << 20, 128 << 20]));
    assert_eq!((advice.max_nchannels, advice.set_aside.len()), (None, 0));
    assert_eq!(format!("{:.2}", rule.gain.rules.unwrap().speedup), "1.08");
}
