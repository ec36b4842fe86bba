//! The sweep: it plans cells, and then checks, times and traces each on all ranks.
//!
//! Start at [`run`]. A request becomes a [`Plan`] in `setup`. Process 0 then announces `stages`, which are the whole
//! plan or the parts that `tuning` asks for. `rounds` runs a stage on a thread for each `rank`, which takes each group
//! of candidates through `measure`, on a `runner` of its own or in a `worker`. The `recorder` writes the rows.

mod agreement;
mod backup;
mod conflicts;
pub mod cores;
mod devices;
mod engines;
mod history;
pub mod inputs;
mod job_calls;
mod layout;
mod manifest;
mod measure;
mod missing;
mod observer;
mod outline;
pub mod perf;
mod plan;
pub mod queues;
mod rank;
pub mod rdma;
mod recorder;
mod request;
mod rounds;
mod runner;
mod runners;
mod search_space;
mod setup;
mod stages;
mod task;
#[cfg(test)]
mod tests;
mod timeline;
mod tuning;
mod variables;
pub mod worker;
mod workload;

pub use layout::Layout;
pub use measure::MAX_BATCH;
pub use observer::{Observer, Outcome, Progress, Tuned};
pub use plan::Plan;
pub use recorder::RunOutput;
pub use request::{AlgorithmSet, MachineRequest, Method, PlantedFaults, Request, Requirement};
pub use task::{Task, run};
pub use variables::{SweptVariable, SweptVariables};
pub use workload::Fault;
