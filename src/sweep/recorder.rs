//! Where process 0 puts what was measured: the run folder, and then the exporters.

use crate::error::Result;
use crate::export::{self, Exporters};
use crate::run::{Measured, Run, RunWriter};

pub struct Recorder {
    pub writer: RunWriter,
    pub exporters: Exporters,
    /// Whether a resumed run has rows that the exporters have not counted.
    has_earlier_rows: bool,
}

impl Recorder {
    pub fn start(writer: RunWriter, export: export::Options, has_earlier_rows: bool) -> Result<Self> {
        Ok(Self { exporters: Exporters::start(export, &writer)?, writer, has_earlier_rows })
    }

    /// Adds a turn's new rows.
    pub fn record(&mut self, rivals: &mut [Measured]) -> Result<()> {
        self.end_replacing()?;
        self.writer.record(rivals)?;
        self.exporters.record(rivals);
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

    /// Delivers the run, unless it was complete before, and gives the warnings.
    pub fn finish(&mut self) -> Result<Vec<String>> {
        if self.writer.was_complete() { Ok(Vec::new()) } else { self.exporters.finish(&self.writer) }
    }
}
