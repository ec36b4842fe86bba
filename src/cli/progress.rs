//! A sweep's messages on standard error, and its progress bar, which shows only on a terminal.

use collbench_core::collective::size;
use indicatif::{ProgressBar, ProgressStyle};

use super::{summary, tell};
use crate::sweep::Progress;

pub struct ProgressDisplay {
    bar: ProgressBar,
}

impl Default for ProgressDisplay {
    fn default() -> Self {
        Self { bar: ProgressBar::hidden() }
    }
}

impl ProgressDisplay {
    pub fn show(&mut self, progress: Progress) {
        match progress {
            Progress::Notice(notice) => self.say(format!("notice: {notice}")),
            Progress::Warning(warning) => self.say(format!("warning: {warning}")),
            Progress::Serving(address) => self.say(format!("serving metrics at http://{address}/metrics")),
            Progress::Fault(row) => self.say(summary::fault(row)),
            // The bar's length is a time, so that large sizes weigh as much as they take.
            Progress::Sweeping { expected_time } => {
                let style = ProgressStyle::with_template("{bar:30} {percent:>3}%  {eta} left  {msg}");
                self.bar = ProgressBar::new(expected_time.as_micros() as u64)
                    .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
            }
            Progress::Swept { cells_done, cells, collective, bytes, expected_time } => {
                let size = size::format(bytes);
                self.bar.set_message(format!("{cells_done} of {cells} cells, at {collective} {size}"));
                self.bar.inc(expected_time.as_micros() as u64);
            }
            Progress::Searching => self.bar = ProgressBar::new_spinner(),
            Progress::Tuning { cells_done, doing, collective, bytes } => {
                let size = size::format(bytes);
                self.bar.set_message(format!("{cells_done} cells; {doing} {collective} at {size}"));
            }
            Progress::Tuned { cells_done, grid_cells, folder } => {
                let folder = folder.display();
                self.say(format!("measured {cells_done} cells for a grid of {grid_cells}, into {folder}"));
            }
        }
    }

    pub fn clear(&mut self) {
        std::mem::replace(&mut self.bar, ProgressBar::hidden()).finish_and_clear();
    }

    fn say(&self, line: String) {
        self.bar.suspend(|| tell(line));
    }
}
