//! Steps of hosts whose clocks are far apart must end up on one timeline.

use std::collections::HashMap;

use crate::process::Process;
use crate::{SMALL, Site, all_succeed, command};

const SHIFT_NS: i64 = 1_000_000_000_000;

/// A peer and a number.
type Message = (u32, u32);
/// As `events.bin` stores them. Both start with the rank and the channel, and end with the start and the phases.
type KernelStep = (u32, u32, u32, u32, Option<Message>, Option<Message>, u64, u64, [u64; 4]);
type ProxyStep = (u32, u32, bool, Message, u64, u64, [u64; 3]);
type Operation = (u32, u16, u64, u64, u64, u64, Vec<KernelStep>, Vec<ProxyStep>);

fn operations(site: &Site) -> Vec<Operation> {
    let file = std::fs::read(site.out().join("events.bin")).unwrap();
    let (mut rest, mut operations) = (file.strip_prefix(b"collbench events 1\n").unwrap(), Vec::new());
    while let Some((length, after)) = rest.split_first_chunk() {
        let (frame, after) = after[4..].split_at(u32::from_le_bytes(*length) as usize);
        operations.push(postcard::from_bytes(frame).unwrap());
        rest = after;
    }
    operations
}

/// Checks that no receive ends before its send starts by more than the stored errors, and counts the messages.
fn check_causality(site: &Site) -> usize {
    let mut errors: HashMap<(u32, u32), u64> = HashMap::new();
    for line in site.table("clocks.csv") {
        let key = (line["cell"].parse().unwrap(), line["rank"].parse().unwrap());
        *errors.entry(key).or_default() += line["error_ns"].parse::<u64>().unwrap();
    }
    // A large error would excuse anything.
    assert!(errors.values().all(|&error_ns| error_ns < SHIFT_NS as u64 / 1000));
    let mut checked = 0;
    for (cell, .., kernel, _) in operations(site) {
        let send = |&(rank, channel, _, _, _, sent, _, start_ns, _): &KernelStep| {
            Some(((rank, channel, sent?), start_ns))
        };
        let sends: HashMap<_, _> = kernel.iter().filter_map(send).collect();
        for (rank, channel, _, _, received, _, _, start_ns, phases_ns) in kernel {
            let Some((peer, number)) = received else { continue };
            let (sent_ns, end_ns) =
                (sends[&(peer, channel, (rank, number))], start_ns + phases_ns.iter().sum::<u64>());
            let error_ns = errors[&(cell, rank)] + errors[&(cell, peer)];
            assert!(
                end_ns + error_ns >= sent_ns,
                "cell {cell}, {peer} to {rank}: {sent_ns}, {end_ns} ± {error_ns}"
            );
            checked += 1;
        }
    }
    checked
}

#[test]
#[ignore = "needs root and faketime"]
fn real_clocks_that_are_1000_s_apart_give_one_timeline() {
    let site = Site::new();
    let ahead = "unshare --time --monotonic 1000 --fork faketime --exclude-monotonic -f +1000s";
    let behind = "env NCCL_HOSTID=b faketime --exclude-monotonic -f -1000s";
    let start = |(process, wrapper)| {
        Process::start(command(&format!("{wrapper} {} {}", site.sweep(SMALL), site.joining(process, 3))))
    };
    all_succeed(&[(0, ""), (1, ahead), (2, behind)].map(start).map(Process::wait));
    let lines = site.table("clocks.csv");
    assert_eq!(lines.len(), 6 * 3);
    for line in lines {
        let [rank, offset_ns] = ["rank", "offset_ns"].map(|name| line[name].parse::<i64>().unwrap());
        assert!((offset_ns - [0, -SHIFT_NS, SHIFT_NS][rank as usize]).abs() < SHIFT_NS / 1000, "{line:?}");
    }
    assert!(check_causality(&site) > 50);
}

#[test]
#[ignore = "needs a GPU"]
fn two_processes_on_a_gpu_give_one_timeline() {
    let site = Site::new();
    let sweep = "--backend cuda --engine native --sizes 1M --algorithms ring --protocols simple --channels 2 --cell-time 1ms";
    all_succeed(&site.run(sweep, &["--ranks 1"; 2]));
    assert_eq!(site.table("clocks.csv").iter().filter(|line| line["clock"] == "gpu").count(), 2);
    for line in site.table("clocks.csv").iter().filter(|line| line["clock"] == "gpu") {
        assert!((1..=1024).contains(&line["tick_ns"].parse::<u64>().unwrap()), "{line:?}");
    }
    assert!(check_causality(&site) >= 8);
}
