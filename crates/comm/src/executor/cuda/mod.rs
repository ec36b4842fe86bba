//! The CUDA executor's host side: it picks a kernel variant, uploads a program and launches it.

mod blocks;
mod image;
mod variant;

use std::sync::Arc;

use bytemuck::{Pod, Zeroable, bytes_of};

pub use variant::precompile;

use collbench_core::collective::Protocol;
use collbench_core::{Error, Result};
use collbench_schedule::flat::{FlatProgram, Reduction};

use super::timeline::{Stamps, Timeline};
use super::{DeviceStatus, LaunchConfig, Relocation};
use crate::device::cuda::{CallerStream, CudaStream, Gpu, Kernel, KernelOverlap};
use crate::device::{Buffer, Memory, Slab};

/// Recorded times count 2^this nanoseconds, which is the resolution of the GPU's clock.
const TICK_SHIFT: u32 = 5;

pub struct Executable {
    pub program: FlatProgram,
    gpu: &'static Gpu,
    kernel: Kernel,
    blocks: u32,
    pub threads: u32,
    shared_bytes: u32,
    arguments: Arguments,
    _image: Buffer,
    _status: Arc<DeviceStatus>,
    /// For each lane, a record that holds its start time, and then one for each of its traced steps.
    records: Option<Arc<Memory>>,
    /// A relocatable program's records are copied to the host after each launch, and read there.
    copied_records: Option<Arc<Memory>>,
    traced_steps: Vec<u64>,
}

/// Mirrors `Arguments` in `kernels/program.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    image_address: u64,
    block_stride: u32,
    staged_bytes: u32,
    status_addresses: [u64; 3],
    flag_mask: u32,
    slot_bytes: u32,
    ranks: u16,
    hands_over: u16,
    lanes_per_block: u16,
    entry_bytes: u16,
    hands_over_after: u64,
}

/// Mirrors `Stamps` in `kernels/program.cuh`.
type Record = [u32; 8];

/// Loads a variant, once. That waits for every kernel that this process has running on the GPU.
pub(crate) fn load_kernel(
    gpu: &Gpu,
    protocol: Protocol,
    reductions: &[Reduction],
    is_slowed: bool,
    setup: LaunchConfig,
) -> Result<Kernel> {
    let mut variant = variant::of(protocol, reductions, setup.traced, gpu.architecture)?;
    variant.defines.extend(is_slowed.then(variant::slowed));
    variant.defines.extend(setup.is_relocatable.then(variant::relocatable));
    gpu.kernel(&variant, "execute")
}

impl Executable {
    pub fn load(
        program: FlatProgram,
        slab: &mut Slab,
        gpu: &'static Gpu,
        status: &Arc<DeviceStatus>,
        setup: LaunchConfig,
    ) -> Result<Self> {
        let blocks = blocks::arrange(&program, gpu.multiprocessors, setup)?;
        let kernel =
            load_kernel(gpu, program.wire.protocol, &program.reductions, program.is_slowed(), setup)?;
        let hands_over = 2 * blocks.lanes.len() as u32 <= gpu.multiprocessors / setup.sharing_ranks;
        let overlap = if hands_over { KernelOverlap::StartsAndHandsOver } else { KernelOverlap::Starts };
        // A recorded launch waits for the host, so it gains nothing from starting early.
        let is_recorded = setup.traced && setup.is_relocatable;
        let kernel = if is_recorded { kernel } else { gpu.overlapping(kernel, overlap)? };

        let (device, traced_steps) = (&slab.device, super::traced_steps(&program, setup.traced));
        let record_bytes = |steps: u64| (1 + steps) * size_of::<Record>() as u64;
        let records =
            setup.traced.then(|| Memory::on(device, traced_steps.iter().copied().map(record_bytes).sum()));
        let records = records.transpose()?;
        let mut traces = Vec::new();
        let mut address = records.as_ref().map_or(0, |records| records.address());
        for &steps in &traced_steps {
            traces.push((address, steps));
            address += record_bytes(steps);
        }
        let copied = records.as_ref().filter(|_| is_recorded);
        let copied_records =
            copied.map(|records| Memory::shared_with(device, records.bytes())).transpose()?;
        if setup.traced && !setup.is_relocatable {
            gpu.compare_clocks()?;
        }

        let image = image::build(&program, &blocks, &traces);
        let threads = blocks.threads;
        if threads > 0 && !gpu.fits(kernel, threads, image.shared_bytes)? {
            let shape = format!("{threads} threads and {} bytes of shared memory", image.shared_bytes);
            return Err(Error::Unsupported(format!("a block of {shape} does not fit on {}", gpu.name)));
        }
        let memory = slab.holding(&image.bytes)?;
        let arguments = Arguments {
            image_address: memory.address(),
            block_stride: image.block_stride,
            staged_bytes: image.staged_bytes,
            status_addresses: status.addresses(),
            flag_mask: program.wire.flag_mask,
            slot_bytes: program.wire.slot_bytes as u32,
            ranks: program.ranks as u16,
            hands_over: hands_over.into(),
            lanes_per_block: image.lanes_per_block,
            // Eight entries fit in shared memory, so one is short enough.
            entry_bytes: image.entry_bytes as u16,
            hands_over_after: blocks.steps_until_peers_are_resident(&program).unwrap_or(0) as u64,
        };
        let (blocks, shared_bytes) = (blocks.lanes.len() as u32, image.shared_bytes as u32);
        Ok(Self {
            program,
            gpu,
            kernel,
            blocks,
            threads,
            shared_bytes,
            arguments,
            _image: memory,
            _status: status.clone(),
            records,
            copied_records,
            traced_steps,
        })
    }

    /// # Safety
    /// As for [`super::Executable::launch`].
    pub unsafe fn launch(&self, stream: &CudaStream) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.launch_with(&[bytes_of(&self.arguments)], stream) }
    }

    /// # Safety
    /// As for [`super::Executable::launch_relocated`].
    pub unsafe fn launch_relocated(&self, relocation: &Relocation, stream: &CudaStream) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.launch_with(&[bytes_of(&self.arguments), bytes_of(relocation)], stream) }
    }

    /// # Safety
    /// The arguments must be the kernel's, and what they point to must outlive it.
    unsafe fn launch_with(&self, arguments: &[&[u8]], stream: &CudaStream) -> Result<()> {
        if self.blocks == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the arguments.
        unsafe { stream.launch(self.kernel, self.blocks, self.threads, self.shared_bytes, arguments) }
    }

    /// It does not hand over as it starts: the caller's next kernel could fill a GPU that ranks share, and keep a peer out.
    ///
    /// # Safety
    /// As for [`super::Executable::launch_relocated`].
    pub unsafe fn launch_for_caller(&self, relocation: &Relocation, stream: &CallerStream) -> Result<()> {
        if self.blocks == 0 {
            return Ok(());
        }
        let arguments = Arguments { hands_over: 0, ..self.arguments };
        let arguments = [bytes_of(&arguments), bytes_of(relocation)];
        // SAFETY: the arguments are the kernel's, and the caller keeps alive what they point to.
        unsafe { stream.launch(self.kernel, self.blocks, self.threads, self.shared_bytes, &arguments) }
    }

    /// Where the kernel writes its records, and their copy on the host, if it has one.
    pub fn records_and_copy(&self) -> Option<(&Memory, &Memory)> {
        self.records.as_deref().zip(self.copied_records.as_deref())
    }

    pub fn timelines(&self) -> Result<Vec<Timeline>> {
        let Some(memory) = self.copied_records.as_ref().or(self.records.as_ref()) else {
            return Ok(Vec::new());
        };
        let mut records = vec![Record::default(); memory.bytes() as usize / size_of::<Record>()];
        memory.read(0, bytemuck::cast_slice_mut(&mut records))?;
        let (mut records, offset_ns) = (records.into_iter(), self.gpu.clock_offset_ns());
        let stamps = |record: Record| {
            let [dependency_ns, receive_ns, credit_ns, end_ns, polled_ns, arrival_ns, ..] =
                record.map(|ticks| u64::from(ticks) << TICK_SHIFT);
            Stamps {
                dependency_ns,
                receive_ns,
                credit_ns,
                end_ns,
                polled_ns,
                arrival_ns,
                late_port: record[6] as u16,
            }
        };
        let timeline = |&steps: &u64| {
            let [start_ns, ..]: [u64; 4] = bytemuck::cast(records.next().unwrap_or_default());
            Timeline {
                start_ns: start_ns.wrapping_add(offset_ns),
                steps: records.by_ref().take(steps as usize).map(stamps).collect(),
            }
        };
        Ok(self.traced_steps.iter().map(timeline).collect())
    }
}
