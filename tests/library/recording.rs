//! A recorder gets every launch's steps, on the library's streams, on the caller's and in graphs.

use std::sync::{Arc, Mutex};

use collbench::DataType::U32;
use collbench::ReduceOp::Sum;
use collbench::{
    Call, Communicator, Config, Device, RecordedLaunch, RecordedRank, StepRecorder, StepSink, StreamCalls,
    Trace,
};
use collbench_comm::device::cuda::CudaGraph;

use crate::{gpu, on_ranks};

#[derive(Clone, Debug, Default)]
pub struct Launches(Arc<Mutex<Vec<(u32, RecordedLaunch, Trace)>>>);

impl StepRecorder for Launches {
    fn begin(&self, &RecordedRank { rank, .. }: &RecordedRank) -> collbench::Result<StepSink> {
        let all = self.0.clone();
        Ok(Box::new(move |launch, trace| all.lock().unwrap().push((rank, launch.clone(), trace))))
    }
}

impl Launches {
    pub fn config(&self) -> Config {
        Config { step_recorder: Some(Arc::new(self.clone())), ..Config::default() }
    }

    pub fn of(&self, rank: u32) -> Vec<(RecordedLaunch, Trace)> {
        let all = self.0.lock().unwrap();
        all.iter()
            .filter(|it| it.0 == rank)
            .map(|(_, launch, trace)| (launch.clone(), trace.clone()))
            .collect()
    }

    /// Each launch has steps of its own, after those of the one before. The clocks' offset may move by a little.
    fn assert_are(&self, ranks: u32, bytes: &[u64]) {
        for own in (0..ranks).map(|rank| self.of(rank)) {
            assert_eq!(Vec::from_iter(own.iter().map(|(launch, _)| launch.bytes)), bytes);
            let starts = Vec::from_iter(own.iter().map(|(_, trace)| trace.extent_ns().unwrap().0));
            assert!(starts.is_sorted_by(|earlier, later| earlier < later), "{starts:?}");
        }
    }
}

fn queued_launches_are_all_recorded(device: &Device) {
    let launches = Launches::default();
    on_ranks(device, 3, &launches.config(), |rank| {
        let (me, buffer, other) = (rank.number, rank.buffer(&vec![1u32; 1 << 18]), rank.buffer(&[0u32; 5]));
        for count in [1 << 18, 7, 7, 1 << 18] {
            rank.communicator
                .run(&[Call::all_reduce(&buffer, &buffer, count, U32, Sum)], &mut rank.stream)
                .unwrap();
        }
        let shift = [Call::send(&buffer, 5, U32, (me + 1) % 3), Call::receive(&other, 5, U32, (me + 2) % 3)];
        rank.communicator.run(&shift, &mut rank.stream).unwrap();
        assert_eq!(rank.read::<u32>(&other), [81; 5]);
    });
    launches.assert_are(3, &[1 << 20, 28, 28, 1 << 20, 20]);
    assert_eq!(launches.of(1)[4].0.transfers, Some(vec![[1, 2], [0, 1]]));
}

#[test]
fn queued_launches_are_all_recorded_on_the_host() {
    queued_launches_are_all_recorded(&Device::cpu());
}

/// Whether one rank's launch waits behind another's depends on the order in which the ranks queue them.
#[test]
#[ignore = "needs a GPU"]
fn queued_launches_are_all_recorded_on_the_gpu() {
    (0..1000).for_each(|_| queued_launches_are_all_recorded(&gpu()));
}

#[derive(Debug)]
struct Panicking;

impl StepRecorder for Panicking {
    fn begin(&self, &RecordedRank { rank, .. }: &RecordedRank) -> collbench::Result<StepSink> {
        Ok(Box::new(move |_, _| assert_ne!(rank, 1, "this sink is meant to panic")))
    }
}

fn a_recorder_that_panics_fails_the_communicator(device: &Device) {
    on_ranks(device, 2, &Config { step_recorder: Some(Arc::new(Panicking)), ..Config::default() }, |rank| {
        let buffer = rank.buffer(&[1u32; 5]);
        let mut run = || {
            rank.communicator.run(&[Call::all_reduce(&buffer, &buffer, 5, U32, Sum)], &mut rank.stream)?;
            rank.stream.synchronize()
        };
        let error = run().and_then(|()| run()).unwrap_err().to_string();
        assert!(error.contains("the step recorder of rank 1 panicked"), "{error}");
    });
}

#[test]
fn a_recorder_that_panics_fails_the_communicator_on_the_host() {
    a_recorder_that_panics_fails_the_communicator(&Device::cpu());
}

#[test]
#[ignore = "needs a GPU"]
fn a_recorder_that_panics_fails_the_communicator_on_the_gpu() {
    a_recorder_that_panics_fails_the_communicator(&gpu());
}

/// One thread drives both ranks. Each pair of calls doubles the values twice.
#[test]
#[ignore = "needs a GPU"]
fn a_caller_s_streams_and_graphs_run_calls_on_the_gpu() {
    let (device, launches) = (gpu(), Launches::default());
    for config in [Config::default(), launches.config()] {
        let mut communicators = Communicator::local(&[device.clone(), device.clone()], &config).unwrap();
        let mut streams = [(); 2].map(|()| device.stream().unwrap());
        let buffers = [(); 2].map(|()| device.upload(bytemuck::cast_slice(&vec![1u32; 50_000])).unwrap());
        let handles = streams.each_ref().map(|stream| [stream.begin_external_work().unwrap()]);
        let calls = buffers.each_ref().map(|it| [Call::all_reduce(it, it, 50_000, U32, Sum)]);
        let each = communicators.iter_mut().zip(&calls).zip(&handles);
        let mut groups = Vec::from_iter(each.map(|((communicator, calls), streams)| StreamCalls {
            communicator,
            calls,
            streams,
        }));
        // SAFETY: the streams, buffers and communicators outlive the calls and the graphs, and nothing else uses the buffers.
        unsafe {
            Communicator::run_on(&mut groups).unwrap();
            let graphs = Vec::from_iter(groups.iter_mut().zip(&streams).map(|(group, stream)| {
                let twice = || (0..2).try_for_each(|_| Communicator::run_on(std::slice::from_mut(group)));
                CudaGraph::capture(stream, twice).unwrap()
            }));
            for _ in 0..3 {
                graphs.iter().zip(&streams).for_each(|(graph, stream)| graph.replay(stream).unwrap());
            }
            Communicator::run_on(&mut groups).unwrap();
            communicators.iter_mut().for_each(|communicator| communicator.synchronize().unwrap());
        }
        for (stream, buffer) in streams.iter_mut().zip(&buffers) {
            assert!(stream.read(buffer).unwrap().chunks(4).all(|value| value == 256u32.to_ne_bytes()));
        }
    }
    launches.assert_are(2, &[200_000; 8]);
}
