//! A collective library for CUDA and the CPU, and the benchmark that sweeps it.
//!
//! Each rank has a [`Communicator`] and a thread. Replace [`Device::cpu`] with [`Device::cuda`], and the same
//! code runs on a GPU.
//!
//! ```
//! use collbench::{Call, Communicator, Config, DataType, Device, ReduceOp};
//!
//! fn rank(mut communicator: Communicator) -> collbench::Result<Vec<u8>> {
//!     let mut stream = communicator.device().stream()?;
//!     let buffer = communicator.device().alloc(3)?;
//!     stream.write(&buffer, &[1, 10, communicator.rank() as u8])?;
//!     communicator.run(&[Call::all_reduce(&buffer, &buffer, 3, DataType::U8, ReduceOp::Sum)], &mut stream)?;
//!     stream.read(&buffer)
//! }
//!
//! let communicators = Communicator::local(&vec![Device::cpu(); 4], &Config::default())?;
//! let threads: Vec<_> = communicators.into_iter().map(|each| std::thread::spawn(|| rank(each))).collect();
//! for thread in threads {
//!     assert_eq!(thread.join().unwrap()?, [4, 40, 6]);
//! }
//! # Ok::<(), collbench::Error>(())
//! ```
//!
//! [`Communicator::run`] talks to the other ranks at every call. To pay for that once, or to choose how an
//! operation runs, prepare it. This group passes a value round a ring, three times:
//!
//! ```
//! use collbench::{Call, Communicator, Config, DataType, Device, Options, Protocol};
//!
//! fn rank(mut communicator: Communicator) -> collbench::Result<u8> {
//!     let (rank, device) = (communicator.rank(), communicator.device().clone());
//!     let (mut stream, mine, theirs) = (device.stream()?, device.alloc(1)?, device.alloc(1)?);
//!     let group = [Call::send(&mine, 1, DataType::U8, (rank + 1) % 4), Call::receive(&theirs, 1, DataType::U8, (rank + 3) % 4)];
//!     let mut options = Options::default();
//!     options.protocol = Some(Protocol::Ll);
//!     let shift = communicator.prepare(&group, &options)?;
//!
//!     let mut value = vec![rank as u8];
//!     for _ in 0..3 {
//!         stream.write(&mine, &value)?;
//!         shift.launch(&mut stream)?;
//!         value = stream.read(&theirs)?;
//!     }
//!     Ok(value[0])
//! }
//!
//! let communicators = Communicator::local(&vec![Device::cpu(); 4], &Config::default())?;
//! let threads: Vec<_> = communicators.into_iter().map(|each| std::thread::spawn(|| rank(each))).collect();
//! let values: Vec<u8> = threads.into_iter().map(|thread| thread.join().unwrap().unwrap()).collect();
//! assert_eq!(values, [1, 2, 3, 0]);
//! # Ok::<(), collbench::Error>(())
//! ```

#![warn(missing_docs)]

mod cli;
mod engine;
#[cfg(test)]
mod fuzz;
mod sweep;

#[doc(hidden)]
pub use cli::main;
pub use collbench_comm::device::{Buffer, Device, Stream};
pub use collbench_comm::{Call, Choice, Communicator, Config, Graph, Options, Prepared, Used};
pub use collbench_core::collective::{Algorithm, Backend, DataType, Protocol, ReduceOp, Transport};
pub use collbench_core::event::{Direction, KernelStep, Message, ProxyStep, Trace};
pub use collbench_core::{Error, Result};
pub use collbench_schedule::msccl::MscclFile;
