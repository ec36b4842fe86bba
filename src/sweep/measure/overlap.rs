//! The pass that `--overlap` adds: each candidate and a matrix product, alone and then together, in rounds.

use std::time::Duration;

use collbench_core::Result;
use collbench_core::collective::GemmShape;
use collbench_run::{Measured, Overlap, OverlapTimes, Row, Slowed, Status};

use super::rows::{judge, prefixed};
use super::statistics::{self, MIN_SAMPLES};
use super::{CellFailure, MAX_SAMPLES, Measurer};
use crate::sweep::plan::PlannedCell;
use crate::sweep::runner::Command;
use crate::sweep::runner::{OverlapParts, OverlapRun};

/// A product that starts this late, and after half of the collective, has not really run beside it.
const NOTABLE_LAG_US: f64 = 50.0;
const PARTS: [OverlapParts; 3] = [OverlapParts::Collective, OverlapParts::Gemm, OverlapParts::Both];

/// A run for each of `PARTS`.
type Sample = [OverlapRun; 3];

impl Measurer<'_> {
    /// `candidates` are the cells that are still `ok`, with their positions.
    pub(super) fn overlap(
        &mut self,
        shape: GemmShape,
        candidates: Vec<(usize, &PlannedCell)>,
        measured: &mut [Measured],
    ) -> Result<(), CellFailure> {
        let mut sampled = Vec::new();
        for (at, planned) in candidates {
            self.lockstep.before_work();
            self.load_gemm(planned, shape).map_err(|error| (at, error))?;
            sampled.push((at, (planned, Vec::new())));
        }
        let is_finished = |row: &Row| row.cost().is_some();
        self.sample_in_turn(&mut sampled, measured, is_finished, |this, (planned, samples), measured| {
            match is_finished(&measured.row) {
                false => this.sample_beside(planned, samples, measured),
                true => PARTS.into_iter().try_for_each(|parts| this.overlap_run(planned, parts).map(drop)),
            }
        })
    }

    /// A GPU computes for one model, however many ranks share it. So only its first rank gets a product.
    fn load_gemm(&mut self, planned: &PlannedCell, shape: GemmShape) -> Result<()> {
        let (job, rank) = (&self.job, self.job.rank() as usize);
        let places = job.all_gather(&(job.member(job.rank()).process, self.rank.runners.device.ordinal()))?;
        let is_first = !places[..rank].contains(&places[rank]);
        self.command(planned, Command::LoadGemm { shape: is_first.then_some(shape) })?;
        self.command(planned, Command::LoadSingle)?;
        self.overlap_run(planned, OverlapParts::Both).map(drop)
    }

    fn overlap_run(&mut self, planned: &PlannedCell, parts: OverlapParts) -> Result<OverlapRun> {
        let salt = self.fresh_salt();
        Ok(self.command(planned, Command::TimeOverlap { salt, parts })?.overlap_run)
    }

    /// If the sample is the last, the collective's output is checked and the row gets its times.
    fn sample_beside(
        &mut self,
        planned: &PlannedCell,
        samples: &mut Vec<Sample>,
        measured: &mut Measured,
    ) -> Result<()> {
        let mut sample = Sample::default();
        for (overlap_run, parts) in sample.iter_mut().zip(PARTS) {
            *overlap_run = self.overlap_run(planned, parts)?;
        }
        samples.push(sample);
        let row = &mut measured.row;
        if judge_gemm(&sample, row)
            && let Some(times) = times_if_enough(samples, self.plan.request.method.cell_time)
            && judge(&self.command(planned, Command::Verify)?, " beside the product", row)
        {
            row.overlap = row.overlap.map(|overlap| Overlap { times: Some(times), ..overlap });
            note_lag(samples, &times, row);
        }
        if row.status != Status::Ok {
            measured.traces.clear();
        }
        Ok(())
    }
}

/// Whether every product was right. If not, the row becomes `wrong`.
fn judge_gemm(sample: &Sample, row: &mut Row) -> bool {
    let wrong: u64 = sample.iter().map(|overlap_run| overlap_run.wrong_elements).sum();
    if wrong > 0 {
        (row.status, row.timing, row.wrong) = (Status::Wrong, None, Some(wrong));
        let first = sample.iter().find_map(|overlap_run| overlap_run.first_wrong);
        let place = first.map_or(String::new(), |offset| format!(", first at element offset {offset}"));
        row.note = prefixed(format!("{wrong} wrong elements in the matrix product{place}"), &row.note);
    }
    wrong == 0
}

fn times_if_enough(samples: &[Sample], budget: Duration) -> Option<OverlapTimes> {
    if samples.len() < MIN_SAMPLES {
        return None;
    }
    let both = statistics::summarise(&in_us(samples, |[.., both]| both.both));
    let spent: Duration = samples.iter().flatten().map(|overlap_run| overlap_run.both).sum();
    (statistics::is_precise(&both) || spent >= budget || samples.len() == MAX_SAMPLES).then(|| OverlapTimes {
        both,
        collective: Slowed {
            alone_us: median_us(samples, |[alone, ..]| alone.collective),
            beside_us: median_us(samples, |[.., both]| both.collective),
        },
        product: Slowed {
            alone_us: median_us(samples, |[_, alone, _]| alone.gemm),
            beside_us: median_us(samples, |[.., both]| both.gemm),
        },
    })
}

fn note_lag(samples: &[Sample], times: &OverlapTimes, row: &mut Row) {
    let lag_us = median_us(samples, |[.., both]| both.lag);
    if lag_us > NOTABLE_LAG_US.max(times.collective.beside_us / 2.0) {
        row.note =
            prefixed(format!("the product could start only {lag_us:.0} us after the collective"), &row.note);
    }
}

fn in_us(samples: &[Sample], pick: fn(&Sample) -> Duration) -> Vec<f64> {
    samples.iter().map(|sample| pick(sample).as_secs_f64() * 1e6).collect()
}

fn median_us(samples: &[Sample], pick: fn(&Sample) -> Duration) -> f64 {
    statistics::summarise(&in_us(samples, pick)).median_us
}

#[cfg(test)]
mod tests {
    use super::*;
    use collbench_run::samples::measured;

    fn sample(lag_us: u64, wrong_elements: u64) -> Sample {
        let overlap_run = |times_us: [u64; 4], wrong_elements| {
            let [collective, gemm, both, lag] = times_us.map(Duration::from_micros);
            OverlapRun {
                collective,
                gemm,
                both,
                lag,
                wrong_elements,
                first_wrong: (wrong_elements > 0).then_some(40),
            }
        };
        [
            overlap_run([400, 0, 400, 0], 0),
            overlap_run([0, 1000, 1000, 0], 0),
            overlap_run([500, 1200, 1200 + lag_us, lag_us], wrong_elements),
        ]
    }

    #[test]
    fn each_part_is_compared_with_itself_alone() {
        assert_eq!(times_if_enough(&[sample(3, 0); 5], Duration::ZERO), None);
        let times = times_if_enough(&[sample(3, 0); 6], Duration::MAX).unwrap();
        let figures =
            [times.both.median_us, 100.0 * times.product.slowdown(), 100.0 * times.collective.slowdown()];
        assert_eq!(figures.map(f64::round), [1203.0, 120.0, 125.0]);
    }

    #[test]
    fn a_wrong_or_late_product_shows_in_the_row() {
        let mut row = measured(0, Vec::new()).row;
        for (lag_us, note) in [(200, ""), (480, "the product could start only 480 us after the collective")] {
            let samples = [sample(lag_us, 0); 6];
            row.note.clear();
            note_lag(&samples, &times_if_enough(&samples, Duration::MAX).unwrap(), &mut row);
            assert_eq!(row.note, note);
        }
        assert!(judge_gemm(&sample(0, 0), &mut row) && !judge_gemm(&sample(0, 7), &mut row));
        assert_eq!((row.status, row.timing, row.wrong), (Status::Wrong, None, Some(7)));
        assert!(row.note.starts_with("7 wrong elements in the matrix product, first at element offset 40;"));
    }
}
