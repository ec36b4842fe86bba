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
//! [`Communicator::run`] only queues a call, on whatever buffers it is given. To choose how an operation runs, or
//! to time its steps, prepare it. This group passes a value round a ring, three times:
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
//!
//! # What the compiler refuses
//!
//! A launch, read or write that would race on a [`Buffer`] is an error. The ways round that check do not compile.
//! Two threads cannot use one stream, and neither a stream nor a rank can be cloned:
//!
//! ```compile_fail,E0499
//! # let device = collbench::Device::cpu();
//! let (mut stream, buffer) = (device.stream().unwrap(), device.alloc(1).unwrap());
//! std::thread::scope(|scope| {
//!     scope.spawn(|| stream.write(&buffer, &[1]));
//!     scope.spawn(|| stream.read(&buffer));
//! });
//! ```
//!
//! ```compile_fail,E0599
//! let stream = collbench::Device::cpu().stream().unwrap();
//! let second = stream.clone();
//! ```
//!
//! ```compile_fail,E0599
//! # use collbench::{Communicator, Config, Device};
//! let rank = Communicator::local(&[Device::cpu()], &Config::default()).unwrap().remove(0);
//! let second = rank.clone();
//! ```
//!
//! A second buffer of the same memory needs `unsafe`, and the memory behind a buffer is private:
//!
//! ```compile_fail,E0133
//! # let device = collbench::Device::cpu();
//! let buffer = device.alloc(8).unwrap();
//! let alias = collbench::Buffer::from_raw(&device, buffer.address(), 8);
//! ```
//!
//! ```compile_fail,E0624
//! let buffer = collbench::Device::cpu().alloc(8).unwrap();
//! let memory = buffer.memory();
//! ```
//!
//! A call cannot be changed into one that its constructors would not make:
//!
//! ```compile_fail,E0616
//! # use collbench::{Call, DataType, Device, ReduceOp};
//! # let buffer = Device::cpu().alloc(8).unwrap();
//! let mut call = Call::all_reduce(&buffer, &buffer, 8, DataType::U8, ReduceOp::Sum);
//! call.signature.op = None;
//! ```
//!
//! The benchmark's own shortcuts reserve no buffers, so they need `unsafe` too:
//!
//! ```compile_fail,E0133
//! # use collbench::{Communicator, Config, Device};
//! # let job = collbench_comm::job::Job::local(1, std::time::Duration::MAX).remove(0);
//! let unchecked = Communicator::join(&job, &Device::cpu(), &Config::default());
//! ```
//!
//! ```compile_fail,E0133
//! # let mut stream = collbench::Device::cpu().stream().unwrap();
//! collbench_comm::device::Pattern::fill(&mut stream, &[]);
//! ```

#![warn(missing_docs)]

mod advice;
mod cli;
mod engine;
#[cfg(test)]
mod fuzz;
mod sweep;
mod verdict;

#[doc(hidden)]
pub use cli::main;
pub use collbench_comm::device::{Buffer, Device, Stream};
pub use collbench_comm::job::UniqueId;
pub use collbench_comm::{
    AbortHandle, Call, Choice, Communicator, Config, Graph, Options, Prepared, StepRecorder, StepSink,
    StreamCalls, Used, Window,
};
pub use collbench_core::collective::{Algorithm, Backend, DataType, Protocol, ReduceOp, Transport};
pub use collbench_core::event::{
    Direction, KernelStep, Message, ProxyStep, RecordedLaunch, RecordedRank, Trace,
};
pub use collbench_core::{Error, Result};
pub use collbench_schedule::msccl::MscclFile;
#[doc(hidden)]
pub use engine::nccl::watched_getenv;
