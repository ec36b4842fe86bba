//! The library as another crate uses it. Tests with `gpu` in their name run the same checks on a GPU.

mod arguments;
mod endurance;
mod groups;
mod joining;
mod races;
mod recording;
mod running;
mod small_floats;
mod traces;
mod windows;

use collbench::{Buffer, Communicator, Config, Device, Stream};

/// One rank, as a test's thread has it.
struct Rank {
    communicator: Communicator,
    stream: Stream,
    number: u32,
}

impl Rank {
    fn buffer<T: bytemuck::Pod>(&mut self, values: &[T]) -> Buffer {
        let buffer = self.communicator.device().alloc(size_of_val(values) as u64).unwrap();
        self.stream.write(&buffer, bytemuck::cast_slice(values)).unwrap();
        buffer
    }

    fn read<T: bytemuck::Pod>(&mut self, buffer: &Buffer) -> Vec<T> {
        self.stream.read(buffer).unwrap().chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()
    }
}

fn on_ranks(device: &Device, ranks: usize, config: &Config, work: impl Fn(&mut Rank) + Sync) {
    let communicators = Communicator::local(&vec![device.clone(); ranks], config).unwrap();
    let rank = |communicator: Communicator| Rank {
        stream: device.stream().unwrap(),
        number: communicator.rank(),
        communicator,
    };
    let ranks: Vec<Rank> = communicators.into_iter().map(rank).collect();
    std::thread::scope(|scope| {
        for mut rank in ranks {
            let work = &work;
            scope.spawn(move || work(&mut rank));
        }
    });
}

fn gpu() -> Device {
    Device::cuda(0).unwrap()
}
