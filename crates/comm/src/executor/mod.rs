//! Runs flat programs under the three protocols, on the host or on a GPU, and times their steps.

mod cpu;
pub mod cuda;
pub mod relocation;
mod status;
mod timeline;

use std::sync::Arc;

pub use relocation::Relocation;
pub use status::{DeviceAbortFlag, DeviceStatus};

use collbench_core::event::Trace;
use collbench_core::{Error, Result};
use collbench_schedule::flat::{FlatLane, FlatProgram};

use crate::device::cuda::{CallerStream, CudaStream};
use crate::device::{Slab, Stream};

/// The most steps of one launch that a rank records. Later ones count as dropped.
const MAX_TRACED_STEPS: u64 = 1 << 22;

/// A program that is ready to launch.
pub enum Executable {
    Cpu(Arc<cpu::Executable>),
    Cuda(Box<cuda::Executable>),
}

/// How a program is to run.
#[derive(Clone, Copy)]
pub struct LaunchConfig {
    pub traced: bool,
    /// The threads of a GPU block. `None` suits them to the size of the steps.
    pub threads: Option<u32>,
    /// How many ranks share the GPU.
    pub sharing_ranks: u32,
    /// Whether each launch comes with a [`Relocation`].
    pub is_relocatable: bool,
}

impl Executable {
    pub fn load(
        program: FlatProgram,
        slab: &mut Slab,
        status: &Arc<DeviceStatus>,
        setup: LaunchConfig,
    ) -> Result<Self> {
        Ok(match slab.device.gpu() {
            Some(gpu) => Self::Cuda(Box::new(cuda::Executable::load(program, slab, gpu, status, setup)?)),
            None => Self::Cpu(Arc::new(cpu::Executable::new(program, status.clone(), setup.traced))),
        })
    }

    /// The threads of a block. The host has no blocks.
    pub fn threads(&self) -> Option<u32> {
        match self {
            Self::Cpu(_) => None,
            Self::Cuda(executable) => Some(executable.threads),
        }
    }

    /// # Safety
    /// This, and all the memory that the program's addresses point to, must outlive the launch. Launches
    /// that share a connection or scratch must not overlap.
    pub unsafe fn launch(&self, stream: &mut Stream) -> Result<()> {
        match self {
            Self::Cpu(executable) => stream.push(executable.clone()),
            // SAFETY: the caller's promise is the same.
            Self::Cuda(executable) => unsafe { executable.launch(stream.cuda()?) },
        }
    }

    /// Launches a relocatable program.
    ///
    /// # Safety
    /// As for [`Executable::launch`], and that includes the memory that `relocation` points to.
    pub unsafe fn launch_relocated(&self, relocation: &Relocation, stream: &mut Stream) -> Result<()> {
        match self {
            Self::Cpu(executable) => stream.push(Arc::new(cpu::Relocated(executable.clone(), *relocation))),
            // SAFETY: the caller's promise is the same.
            Self::Cuda(executable) => unsafe { executable.launch_relocated(relocation, stream.cuda()?) },
        }
    }

    /// Launches a relocatable program on a stream that is not the library's.
    ///
    /// # Safety
    /// As for [`Executable::launch_relocated`].
    pub unsafe fn launch_for_caller(&self, relocation: &Relocation, stream: &CallerStream) -> Result<()> {
        match self {
            Self::Cpu(_) => Err(Error::Invalid("host work cannot run on a GPU's stream".into())),
            // SAFETY: the caller's promise is the same.
            Self::Cuda(executable) => unsafe { executable.launch_for_caller(relocation, stream) },
        }
    }

    /// Launches on a stream that is capturing a graph.
    ///
    /// # Safety
    /// As for [`Executable::launch`], for every replay.
    pub unsafe fn launch_on(&self, stream: &CudaStream) -> Result<()> {
        match self {
            Self::Cpu(_) => Err(Error::Invalid("host work cannot be part of a CUDA graph".into())),
            // SAFETY: the caller's promise is the same.
            Self::Cuda(executable) => unsafe { executable.launch(stream) },
        }
    }

    /// The kernel steps of the last launch of a traced program, once it has ended.
    pub fn trace(&self, rank: u32) -> Result<Trace> {
        let (program, timelines) = match self {
            Self::Cpu(executable) => (&executable.program, executable.timelines()),
            Self::Cuda(executable) => (&executable.program, executable.timelines()?),
        };
        Ok(timeline::trace(rank, program, &timelines))
    }
}

/// How many steps of each lane are recorded.
fn traced_steps(program: &FlatProgram, traced: bool) -> Vec<u64> {
    let most = if traced { MAX_TRACED_STEPS / program.lanes.len().max(1) as u64 } else { 0 };
    program.lanes.iter().map(|lane| lane.step_count().min(most)).collect()
}

/// The items of a lane's longest step.
fn most_items(lane: &FlatLane) -> usize {
    lane.loops.iter().flat_map(|each| &each.steps).map(|step| step.items.len()).max().unwrap_or(0)
}
