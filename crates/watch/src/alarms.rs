//! Has the analysis of `collbench job` judge the watched ranks, and tells each verdict once.

use std::collections::BTreeSet;

use collbench_analysis::verdict::Figures;
use collbench_job::{Diagnosis, Suspect, SuspectKind};
use collbench_records::{Record, Records};

use crate::Notice;

#[derive(Default)]
pub struct Alarms {
    /// Those of the last verdict.
    pub suspects: Vec<Suspect>,
    pub is_stuck: bool,
    named: BTreeSet<(u32, SuspectKind)>,
}

impl Alarms {
    pub fn judge(&mut self, records: Vec<Record>, tell: fn(Notice)) {
        // While a job makes its communicators, its ranks may not agree on its size.
        let Ok(records) = Records::of(records, Vec::new()) else { return };
        let diagnosis = Diagnosis::of(&records, &Figures::default());
        let mut is_news = !self.is_stuck && diagnosis.hang.is_some();
        if self.is_stuck && diagnosis.hang.is_none() {
            tell(Notice::MovingAgain);
        }
        self.is_stuck = diagnosis.hang.is_some();
        if !self.is_stuck {
            diagnosis.suspects.iter().for_each(|it| is_news |= self.named.insert((it.rank, it.kind)));
        }
        if is_news {
            tell(Notice::Verdict {
                diagnosis: &diagnosis,
                is_whole: records.records.len() >= diagnosis.ranks as usize,
            });
        }
        self.suspects = diagnosis.suspects;
    }
}
