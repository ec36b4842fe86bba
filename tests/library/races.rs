//! Whatever would race on a buffer is refused. One thread drives all ranks, so that the order of events is fixed.

use collbench::DataType::U8;
use collbench::ReduceOp::Sum;
use collbench::{
    Algorithm, Buffer, Call, Choice, Communicator, Config, Device, Error, Graph, MscclFile, Options,
    Prepared, Protocol, Result, Stream,
};

use crate::gpu;

const BYTES: u64 = 64;

/// Two ranks, each with a stream, an input of ones and an output.
struct Pair {
    communicators: Vec<Communicator>,
    streams: [Stream; 2],
    inputs: [Buffer; 2],
    outputs: [Buffer; 2],
    options: Options,
    call: fn(&Buffer, &Buffer) -> Call,
}

impl Pair {
    /// The ranks write into each other's buffers: directly on one node, and through their proxies on two.
    fn new(device: &Device, nodes: u32) -> Self {
        let (mut config, mut options) = (Config::default(), Options::default());
        config.virtual_nodes = nodes;
        options.algorithm = Choice::BuiltIn(if nodes == 1 { Algorithm::Direct } else { Algorithm::Ring });
        (options.protocol, options.registered) = (Some(Protocol::Simple), true);
        let mut streams = [(); 2].map(|()| device.stream().unwrap());
        let [inputs, outputs] = [(); 2].map(|()| [(); 2].map(|()| device.alloc(BYTES).unwrap()));
        inputs.iter().for_each(|input| streams[0].write(input, &[1; BYTES as usize]).unwrap());
        let communicators = Communicator::local(&[device.clone(), device.clone()], &config).unwrap();
        let call = |input: &Buffer, output: &Buffer| Call::all_reduce(input, output, input.bytes(), U8, Sum);
        Self { communicators, streams, inputs, outputs, options, call }
    }

    fn try_prepare(&mut self) -> Vec<Result<Prepared>> {
        let (inputs, outputs, options) = (&self.inputs, &self.outputs, &self.options);
        std::thread::scope(|scope| {
            let threads = Vec::from_iter(self.communicators.iter_mut().zip(0..).map(|(each, rank)| {
                let call = (self.call)(&inputs[rank], &outputs[rank]);
                scope.spawn(move || each.prepare(&[call], options))
            }));
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    fn prepare(&mut self) -> Vec<Prepared> {
        self.try_prepare().into_iter().map(Result::unwrap).collect()
    }

    fn launch(&mut self, operations: &[Prepared]) {
        operations.iter().zip(&mut self.streams).for_each(|(each, stream)| each.launch(stream).unwrap());
    }

    fn synchronize(&mut self) {
        self.streams.iter_mut().for_each(|stream| stream.synchronize().unwrap());
    }
}

fn in_use<T>(outcome: Result<T>) -> bool {
    matches!(outcome, Err(Error::Invalid(message)) if message.contains("is in use"))
}

fn queued_work_has_its_buffers_to_itself(device: &Device) {
    let (mut pair, mut other) = (Pair::new(device, 1), device.stream().unwrap());
    let whole = device.alloc(2 * BYTES).unwrap();
    pair.outputs[0] = whole.slice(0, BYTES).unwrap();
    let sums = pair.prepare();
    let graphs = [0, 1].map(|rank| Graph::capture(&sums[rank..=rank], &mut pair.streams[rank]).unwrap());
    for as_graph in [false, true] {
        std::thread::scope(|scope| {
            for ((sum, graph), stream) in sums.iter().zip(&graphs).zip(&mut pair.streams) {
                scope
                    .spawn(move || if as_graph { graph.launch(stream) } else { sum.launch(stream) }.unwrap());
            }
        });
        assert!(in_use(other.write(&pair.inputs[0], &[9])));
        assert!(in_use(other.read(&whole)));
        let (last, stream) = (whole.slice(BYTES - 1, 1).unwrap(), &mut other);
        assert!(std::thread::scope(|scope| scope
            .spawn(move || in_use(stream.write(&last, &[9])))
            .join()
            .unwrap()));
        assert_eq!(other.read(&pair.inputs[0]).unwrap(), [1; BYTES as usize]);
        other.write(&whole.slice(BYTES, BYTES).unwrap(), &[9]).unwrap();
        pair.synchronize();
        assert_eq!(other.read(&whole).unwrap()[BYTES as usize - 1..][..2], [2, 9]);
    }
}

fn two_communicators_share_a_buffer_only_on_one_stream(device: &Device) {
    let (mut first, mut second) = (Pair::new(device, 1), Pair::new(device, 1));
    second.inputs = first.outputs.clone();
    let (firsts, seconds) = (first.prepare(), second.prepare());
    first.launch(&firsts);
    assert!(in_use(seconds[0].launch(&mut second.streams[0])));
    second.synchronize();
    first.launch(&seconds);
    assert_eq!(first.streams[0].read(&second.outputs[0]).unwrap(), [4; BYTES as usize]);
}

fn two_ranks_share_only_an_input(device: &Device) {
    let mut pair = Pair::new(device, 1);
    pair.inputs[1] = pair.inputs[0].clone();
    let sums = pair.prepare();
    pair.launch(&sums);
    pair.synchronize();
    for shared in [pair.inputs[0].clone(), pair.outputs[0].clone()] {
        pair.inputs[1] = device.alloc(BYTES).unwrap();
        pair.outputs[1] = shared;
        for outcome in pair.try_prepare() {
            assert!(matches!(outcome, Err(Error::Invalid(message)) if message.contains("uses too")));
        }
    }
}

fn launches_in_different_orders_abort(device: &Device) {
    let mut pair = Pair::new(device, 1);
    let (firsts, seconds) = (pair.prepare(), pair.prepare());
    firsts[0].launch(&mut pair.streams[0]).unwrap();
    let outcome = seconds[1].launch(&mut pair.streams[1]);
    assert!(matches!(outcome, Err(Error::Failed(message)) if message.contains("different orders")));
    assert!(pair.streams[0].synchronize().is_err());
}

fn an_abort_keeps_buffers_until_all_ranks_are_gone(device: &Device) {
    for nodes in [1, 2] {
        let mut pair = Pair::new(device, nodes);
        let mut sums = pair.prepare();
        sums[0].launch(&mut pair.streams[0]).unwrap();
        pair.communicators[1].abort();
        let Pair { mut communicators, streams: [mut stream, _], inputs, outputs, .. } = pair;
        assert!(stream.synchronize().is_err());
        assert!(in_use(stream.read(&outputs[0])) && in_use(stream.write(&inputs[0], &[9])));
        drop((communicators.remove(0), sums.remove(0)));
        assert!(in_use(stream.read(&outputs[0])));
        drop(communicators);
        assert!(in_use(stream.read(&outputs[0])));
        drop(sums);
        stream.write(&outputs[0], &[9]).unwrap();
    }
}

fn races_are_refused(device: &Device) {
    queued_work_has_its_buffers_to_itself(device);
    two_communicators_share_a_buffer_only_on_one_stream(device);
    two_ranks_share_only_an_input(device);
    launches_in_different_orders_abort(device);
    an_abort_keeps_buffers_until_all_ranks_are_gone(device);
}

#[test]
fn races_are_refused_on_the_host() {
    races_are_refused(&Device::cpu());
}

#[test]
#[ignore = "needs a GPU"]
fn races_are_refused_on_the_gpu() {
    races_are_refused(&gpu());
}

/// An in-place reduce-scatter, in which each rank receives into the block of its input that it has just sent.
fn file_with_input_as_scratch() -> MscclFile {
    let gpu = |own: u32| {
        let other = 1 - own;
        let steps = [("s", other, other), ("r", other, other), ("re", other, own)].into_iter().zip(0..);
        let steps = String::from_iter(steps.map(|((kind, from, to), number)| {
            format!(
                r#"<step s="{number}" type="{kind}" srcbuf="i" srcoff="{from}" dstbuf="i" dstoff="{to}"
                    cnt="1" depid="-1" deps="-1" hasdep="0"/>"#
            )
        }));
        format!(
            r#"<gpu id="{own}" i_chunks="2" o_chunks="1" s_chunks="0">
                <tb id="0" send="{other}" recv="{other}" chan="0">{steps}</tb></gpu>"#
        )
    };
    let text = format!(
        r#"<algo name="scratch" proto="Simple" nchannels="1" nchunksperloop="2" ngpus="2" coll="reducescatter"
            inplace="1" outofplace="0">{}{}</algo>"#,
        gpu(0),
        gpu(1)
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    MscclFile::load(file.path()).unwrap()
}

#[test]
fn a_file_that_runs_in_place_has_its_whole_input_to_itself() {
    let (device, half) = (Device::cpu(), BYTES / 2);
    let (mut pair, mut other) = (Pair::new(&device, 1), device.stream().unwrap());
    pair.options.algorithm = Choice::Msccl(file_with_input_as_scratch());
    pair.call = |input, output| Call::reduce_scatter(input, output, output.bytes(), U8, Sum);
    let own_blocks =
        |inputs: &[Buffer; 2]| [0, 1].map(|rank| inputs[rank].slice(rank as u64 * half, half).unwrap());
    pair.outputs = own_blocks(&pair.inputs);
    let (sums, scratch) = (pair.prepare(), pair.inputs[0].slice(half, half).unwrap());
    pair.streams[0].write(&scratch, &[5]).unwrap();
    pair.launch(&sums);
    assert!(in_use(other.read(&scratch)));
    pair.synchronize();
    assert_eq!(other.read(&scratch).unwrap()[0], 1);

    // The inputs share only the block that is neither rank's output.
    let whole = device.alloc(3 * half).unwrap();
    pair.inputs = [0, half].map(|offset| whole.slice(offset, BYTES).unwrap());
    pair.outputs = own_blocks(&pair.inputs);
    for outcome in pair.try_prepare() {
        assert!(matches!(outcome, Err(Error::Invalid(message)) if message.contains("uses too")));
    }
    pair.options.algorithm = Choice::BuiltIn(Algorithm::Ring);
    pair.prepare();
}

#[test]
fn a_forgotten_stream_keeps_its_buffers() {
    let mut pair = Pair::new(&Device::cpu(), 1);
    let sums = pair.prepare();
    pair.launch(&sums);
    let Pair { communicators, streams: [forgotten, mut stream], outputs, .. } = pair;
    std::mem::forget(forgotten);
    drop((communicators, sums));
    assert!(in_use(stream.read(&outputs[0])));
}

#[test]
fn run_tells_every_rank_of_a_buffer_in_use() {
    let (mut first, mut second) = (Pair::new(&Device::cpu(), 1), Pair::new(&Device::cpu(), 1));
    let sums = first.prepare();
    first.launch(&sums);
    let buffers = [&first.outputs[0], &second.outputs[1]];
    std::thread::scope(|scope| {
        for ((each, stream), buffer) in second.communicators.iter_mut().zip(&mut second.streams).zip(buffers)
        {
            scope.spawn(move || {
                let outcome = each.run(&[Call::all_reduce(buffer, buffer, 1, U8, Sum)], stream);
                match each.rank() {
                    0 => assert!(in_use(outcome)),
                    _ => {
                        let error = outcome.and_then(|()| stream.synchronize()).unwrap_err().to_string();
                        assert!(error.contains("rank 0 has a call that was refused"), "{error}");
                    }
                }
            });
        }
    });
}
