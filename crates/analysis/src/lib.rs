//! What a run means: settings to use, causes, differences and the report. Nothing here needs a GPU.

pub mod compare;
pub mod explain;
pub mod neighbours;
pub mod nodes;
pub mod report;
pub mod tune;
pub mod wording;
