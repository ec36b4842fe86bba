//! The advice on made-up machines whose sweeps have lost, failed and stray rows. The seeds are fixed.

use collbench_run::{Row, Status, Used};
use fastrand::Rng;

use super::from_rows;
use super::machine::{CHANNELS, Machine, add_noise, scale};
use crate::tune::Options;
use crate::tune::evidence::spans;

const TOLERANCE: f64 = 0.03;

#[derive(Clone, Copy)]
enum Strays {
    /// From 1.5 times too slow or too fast.
    Gross,
    /// From 1.1 times. In a quarter of the sweeps, the defaults' two first or last rows are too slow as well.
    Slight,
}

#[derive(Debug, Default)]
struct Tally {
    advised: u32,
    /// The intervals that hold the true gain.
    covered: u32,
    /// The seeds with which some size is slower than the defaults, beyond the tolerance and its noise.
    slower: Vec<u64>,
    /// Those with which the mean over all sizes is.
    slower_on_average: Vec<u64>,
    worst_size: f64,
}

/// A sweep as it might come back from a cluster: of some settings and sizes, and not always with what ran.
fn damaged_sweep(machine: &Machine, noise: f64, strays: Strays, rng: &mut Rng) -> Vec<Row> {
    let mut rows = machine.sweep();
    rows.iter_mut().zip(0..).for_each(|(row, number)| row.cell.number = number);
    let (stride, largest) = (rng.u32(1..=2), [20, 26, 30, 30][rng.usize(..4)]);
    let counts = Vec::from_iter(CHANNELS.into_iter().filter(|_| rng.f64() < 0.7));
    rows.retain(|Row { cell, .. }| {
        cell.bytes.ilog2() % stride == 0
            && cell.bytes.ilog2() <= largest
            && cell.channels.is_none_or(|count| counts.contains(&count))
    });
    add_noise(&mut rows, noise, noise, rng);
    let is_reported = rng.f64() < 0.7;
    let factor = |rng: &mut Rng| match strays {
        Strays::Gross => 1.5 * 100f64.powf(rng.f64().powi(2)),
        Strays::Slight => 1.1 * 136f64.powf(rng.f64().powi(3)),
    };
    let has_pair = matches!(strays, Strays::Slight) && rng.f64() < 0.25;
    let pair = has_pair.then(|| (if rng.bool() { 10 } else { largest - stride }, factor(rng)));
    rows.retain_mut(|row| {
        row.used = if is_reported { row.used.clone() } else { Used::default() };
        if let Some((first, factor)) = pair.filter(|_| row.cell.channels.is_none())
            && (first..=first + stride).contains(&row.cell.bytes.ilog2())
        {
            scale(row, factor);
            return true;
        }
        // The defaults' rows matter most, so they suffer most.
        let rate = if row.cell.channels.is_none() { 0.04 } else { 0.005 };
        match (rng.f64() / rate) as u32 {
            0 | 1 => return false,
            2 => (row.status, row.timing) = ([Status::Timeout, Status::Failed][rng.usize(..2)], None),
            3 => scale(row, factor(rng).powi(if rng.bool() { 1 } else { -1 })),
            _ => {}
        }
        true
    });
    rows
}

#[test]
fn the_advice_is_never_slower_than_the_defaults_and_its_interval_holds_the_true_gain() {
    let tally = tally(0..400, Strays::Gross);
    assert!(tally.slower.is_empty() && tally.slower_on_average.is_empty());
    assert!(tally.advised >= 200 && tally.covered * 100 >= tally.advised * 92);
}

#[test]
fn slight_and_adjacent_strays_make_no_size_slower() {
    let tally = tally(0..1000, Strays::Slight);
    assert!(tally.slower.is_empty() && tally.slower_on_average.is_empty());
    assert!(tally.advised >= 500 && tally.covered * 100 >= tally.advised * 90);
}

/// Each of these machines got a slower setting when one of the checks on rules and limits was missing.
#[test]
fn strays_at_bends_gaps_and_ends_make_no_size_slower() {
    let slight = [
        10234, 11246, 11644, 11922, 12184, 12398, 15379, 16589, 17076, 19439, 20161, 24845, 27538, 29220,
        32295, 36159, 39280, 43078, 49679, 54732,
    ];
    for tally in [tally([16322, 18119, 102379], Strays::Gross), tally(slight, Strays::Slight)] {
        assert!(tally.slower.is_empty() && tally.slower_on_average.is_empty());
    }
}

fn tally(seeds: impl IntoIterator<Item = u64>, strays: Strays) -> Tally {
    let mut tally = Tally::default();
    for seed in seeds {
        let mut rng = Rng::with_seed(seed);
        let mut machine = Machine::new(&mut rng);
        // On these there is nothing to gain, and every channel is needed.
        if seed % 3 == 0 {
            (machine.misjudgement, machine.saturating_channels) = (1.0, 32);
        }
        let noise = [0.002, 0.01, 0.02][rng.usize(..3)];
        let rows = damaged_sweep(&machine, noise, strays, &mut rng);
        let advice = from_rows(&Vec::from_iter(&rows), &Options::default()).unwrap();

        // Also where nothing was measured, up to 16 GiB.
        let slowdown = |bytes: u64| machine.advised_us(&advice, bytes) / machine.time_us(bytes, None, None);
        let everywhere = Vec::from_iter((10..=34).map(|shift| slowdown(1 << shift)));
        let mean = (everywhere.iter().map(|ratio| ratio.ln()).sum::<f64>() / everywhere.len() as f64).exp();
        tally.slower_on_average.extend((mean > 1.0 + TOLERANCE).then_some(seed));

        let mut sizes = Vec::from_iter(rows.iter().map(|row| row.cell.bytes));
        sizes.dedup();
        let worst = sizes.iter().copied().chain([1 << 34]).map(slowdown).fold(0.0, f64::max);
        // One size cannot be known more closely than its own rows' noise.
        tally.slower.extend((worst > 1.0 + TOLERANCE + 3.0 * noise).then_some(seed));
        tally.worst_size = tally.worst_size.max(worst);

        // The gain is stated from the first size at which the defaults have a time to the last.
        let is_set_aside = |row: &Row| advice.set_aside.iter().any(|it| it.cell == row.cell.number);
        let believed = rows
            .iter()
            .filter(|row| row.cell.channels.is_none() && row.timing.is_some() && !is_set_aside(row));
        let believed = Vec::from_iter(believed.map(|row| row.cell.bytes));
        sizes.retain(|bytes| (believed[0]..=believed[believed.len() - 1]).contains(bytes));
        let truth = sizes.iter().zip(spans(&sizes)).map(|(&bytes, span)| -span * slowdown(bytes).ln());
        let truth = truth.sum::<f64>().exp();
        if let Some(gain) = advice.gain.rules.filter(|_| !advice.keeps_defaults()) {
            tally.advised += 1;
            tally.covered += u32::from((gain.low..=gain.high).contains(&truth));
        }
    }
    println!("{tally:?}");
    tally
}
