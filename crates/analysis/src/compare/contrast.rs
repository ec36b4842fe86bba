//! Finds sizes that changed more than those on either side of them.
//!
//! Most of what differs between two processes is the same at neighbouring sizes, as a time or as a share. So a change that
//! the neighbours do not have shows long before one that they do. It never fails a gate by itself, since making the
//! neighbours slower too would then make the gate pass.

use std::ops::Range;

use super::noise::{CellChange, Scatter};

/// No more sizes than this are judged by the two beside them.
const MOST_SIZES: usize = 8;
/// A change that sizes share still differs between them by this much of itself.
const UNEVEN_SHARE: f64 = 0.25;

/// The changes of one series, by rising size.
pub struct Contrast<'a> {
    pub changes: &'a [CellChange<'a>],
    pub scatter: &'a Scatter,
    pub critical: f64,
}

impl Contrast<'_> {
    /// The runs of sizes that each stand out in the same direction. `counts` says whether a size may be in one.
    pub fn find(&self, counts: impl Fn(usize) -> bool) -> Vec<Range<usize>> {
        let stands_out = |sizes: &Range<usize>| {
            let is_loss = self.changes[sizes.start].log_ratio > 0.0;
            sizes.clone().all(|at| {
                let change = self.changes[at].log_ratio;
                counts(at)
                    && self
                        .noise(at, sizes)
                        .is_some_and(|it| if is_loss { change > it.end } else { change < it.start })
            })
        };
        let (mut found, mut start) = (Vec::new(), 0);
        while start < self.changes.len() {
            let ends = start + 1..=self.changes.len().min(start + MOST_SIZES);
            let longest = ends.map(|end| start..end).rfind(stands_out);
            start = longest.as_ref().map_or(start + 1, |sizes| sizes.end);
            found.extend(longest);
        }
        found
    }

    /// The least loss at which a size stands out by itself.
    pub fn least_loss(&self, at: usize) -> Option<f64> {
        Some(self.noise(at, &(at..at + 1))?.end)
    }

    /// The log ratios that noise can give one of some sizes, going by those beside them. Only a single size does with one
    /// such side, since further on the engine may run something else.
    fn noise(&self, at: usize, sizes: &Range<usize>) -> Option<Range<f64>> {
        let change = &self.changes[at];
        let sides = [self.changes[..sizes.start].last(), self.changes.get(sizes.end)];
        let sides = Some(sides).filter(|sides| sizes.len() == 1 || sides.iter().all(Option::is_some))?;
        let sides = sides.into_iter().flatten();
        let shared = sides.clone().map(|side| side.log_ratio.abs()).reduce(f64::max)?;
        let as_time =
            |side: &CellChange| (side.first_us * side.log_ratio.exp_m1() / change.first_us).max(-1.0).ln_1p();
        let explained = sides.flat_map(|side| [side.log_ratio, as_time(side)]);
        let (least, most) = explained.fold((0.0, 0.0), |(least, most), it| (it.min(least), it.max(most)));
        let deviation = self.scatter.unevenness(change.first_us)?.max(change.stated?);
        let room = self.critical * deviation + UNEVEN_SHARE * shared + change.repeat_slack;
        Some(least - room..most + room)
    }
}
