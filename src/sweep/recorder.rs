//! Where process 0 puts what was measured: the run folder, and then the exporters.

use collbench_core::Result;
use collbench_export::Exporters;
use collbench_run::{Measured, Run, RunWriter};

pub struct Recorder {
    pub writer: RunWriter,
    pub exporters: Exporters,
    /// Whether a resumed run has rows that the exporters have not counted.
    has_earlier_rows: bool,
}

impl Recorder {
    pub fn start(
        writer: RunWriter,
        export: collbench_export::Destinations,
        has_earlier_rows: bool,
    ) -> Result<Self> {
        Ok(Self { exporters: Exporters::start(export, &writer)?, writer, has_earlier_rows })
    }

    /// Adds a turn's new rows.
    pub fn record(&mut self, candidates: &mut [Measured]) -> Result<()> {
        self.end_replacing()?;
        self.writer.record(candidates)?;
        self.exporters.record(candidates);
        Ok(())
    }

    /// Writes the rows that were measured again. Now that no earlier row can change, the exporters count them.
    pub fn end_replacing(&mut self) -> Result<()> {
        if std::mem::take(&mut self.has_earlier_rows) {
            self.writer.write_replacements()?;
            self.exporters.restore(&Run::open(self.writer.dir())?)?;
        }
        Ok(())
    }

    /// Ends and sends the run, unless an earlier sweep has done so, and gives the warnings.
    pub fn finish(&mut self) -> Result<Vec<String>> {
        match (self.writer.was_complete(), self.writer.was_killed()) {
            (false, _) => self.exporters.finish(&self.writer),
            (true, true) => self.exporters.send_stored(&self.writer),
            (true, false) => Ok(Vec::new()),
        }
    }

    /// Keeps the endpoint up for a last scrape. A signal meanwhile leaves the run marked as sent.
    pub fn linger(self) {
        drop(self.writer);
        self.exporters.linger();
    }
}
