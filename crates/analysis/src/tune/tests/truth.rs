//! How close the advice comes to the truth through noise. The seeds are fixed.

use fastrand::Rng;

use super::advise;
use super::machine::{Machine, add_noise, grid, row, sizes};

const SWEEPS: u64 = 200;
/// The real noise, and the noise that the intervals admit to.
const NOISES: [(f64, f64); 2] = [(0.05, 0.05), (0.05, 0.005)];

fn true_rules(machine: &Machine) -> usize {
    let mut pairs: Vec<_> = sizes().map(|bytes| machine.best(bytes).0).collect();
    pairs.dedup();
    pairs.len()
}

#[test]
fn with_five_percent_noise_the_rules_lose_under_three_percent() {
    for ((real, stated), has_auto) in NOISES.into_iter().flat_map(|noise| [(noise, true), (noise, false)]) {
        let (mut losses, mut right_limits) = (Vec::new(), 0);
        for seed in 0..SWEEPS {
            let mut rng = Rng::with_seed(seed);
            let machine = Machine::new(&mut rng);
            let mut rows = machine.sweep();
            rows.retain(|row| has_auto || !row.cell.algorithm.is_auto());
            add_noise(&mut rows, real, stated, &mut rng);
            let advice = advise(&rows);
            assert!(advice.rules.len() <= true_rules(&machine) + 2, "seed {seed}: {:#?}", advice.rules);
            // Also halfway between the sizes measured.
            let all_sizes: Vec<u64> = sizes().chain(sizes().skip(1).map(|bytes| bytes / 4 * 3)).collect();
            let total: f64 = all_sizes.iter().map(|&bytes| machine.loss(&advice, bytes)).sum();
            losses.push(total / all_sizes.len() as f64);
            right_limits += u64::from(advice.max_nchannels == Some(machine.saturating_channels));
        }
        losses.sort_by(f64::total_cmp);
        let mean = losses.iter().sum::<f64>() / losses.len() as f64;
        let (high, worst) = (losses[losses.len() * 9 / 10], losses[losses.len() - 1]);
        println!(
            "stated {stated}, auto {has_auto}: mean {mean:.4}, 90% {high:.4}, worst {worst:.4}, limits {right_limits}"
        );
        assert!(mean < 0.015 && high < 0.03 && right_limits >= SWEEPS * 85 / 100);
    }
}

#[test]
fn without_noise_every_size_is_within_the_tolerance_on_the_fewest_channels() {
    for seed in 0..SWEEPS {
        let machine = Machine::new(&mut Rng::with_seed(seed));
        let advice = advise(&machine.sweep());
        let worst = sizes().map(|bytes| machine.loss(&advice, bytes)).fold(0.0, f64::max);
        assert!(worst <= 0.03 && advice.rules.len() <= true_rules(&machine), "seed {seed}: {worst}");
        assert_eq!(advice.max_nchannels, Some(machine.saturating_channels), "seed {seed}");
    }
}

#[test]
fn equal_candidates_make_one_rule() {
    for ((real, stated), has_auto) in NOISES.into_iter().flat_map(|noise| [(noise, true), (noise, false)]) {
        let (mut single, mut leanest, mut overruled) = (0, 0, 0);
        for seed in 0..SWEEPS {
            let mut rows =
                grid(|bytes, pair, channels| row(bytes, pair, channels, 20.0 + bytes as f64 / 1e5));
            rows.retain(|row| has_auto || !row.cell.algorithm.is_auto());
            add_noise(&mut rows, real, stated, &mut Rng::with_seed(seed));
            let advice = advise(&rows);
            single += u64::from(advice.rules.len() == 1);
            leanest += u64::from(advice.max_nchannels == Some(1));
            overruled += u64::from(has_auto && advice.has_rules());
        }
        println!(
            "stated {stated}, auto {has_auto}: single {single}, leanest {leanest}, overruled {overruled}"
        );
        assert!(single >= SWEEPS * 98 / 100 && leanest >= SWEEPS * 9 / 10 && overruled <= SWEEPS / 50);
    }
}
