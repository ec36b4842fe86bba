//! The run folder: cells, rows and stored events.

mod row;

pub use row::{Cell, Engine, Launch, Row, Status, Timing, Used};
