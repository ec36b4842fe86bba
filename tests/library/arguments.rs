//! `prepare` refuses bad arguments on every rank, and `run` on the rank that gave them. Both leave the communicator usable.

use std::time::Duration;

use collbench::DataType::{U8, U32};
use collbench::ReduceOp::{PreMulSum, Sum};
use collbench::{Buffer, Call, Choice, Communicator, Config, Device, Error, MscclFile, Options};

use crate::{Rank, gpu, on_ranks};

fn still_works(rank: &mut Rank) {
    let buffer = rank.buffer(&[rank.number + 1]);
    rank.communicator.run(&[Call::all_reduce(&buffer, &buffer, 1, U32, Sum)], &mut rank.stream).unwrap();
    assert_eq!(rank.read::<u32>(&buffer), [3]);
}

fn refused(rank: &mut Rank, calls: &[Call], cause: &str) {
    let outcome = rank.communicator.prepare(calls, &Options::default()).map(drop);
    assert!(
        matches!(&outcome, Err(Error::Invalid(message)) if message.contains(cause)),
        "{outcome:?} lacks `{cause}`"
    );
    still_works(rank);
}

/// For a mistake that every rank makes.
fn refused_by_both(rank: &mut Rank, calls: &[Call], cause: &str) {
    let outcome = rank.communicator.run(calls, &mut rank.stream);
    assert!(
        matches!(&outcome, Err(Error::Invalid(message)) if message.contains(cause)),
        "{outcome:?} lacks `{cause}`"
    );
    refused(rank, calls, cause);
}

fn bad_arguments_are_refused(device: &Device) {
    on_ranks(device, 2, &Config::default(), |rank| {
        let (a, b, me) = (rank.buffer(&[0u8; 64]), rank.buffer(&[0u8; 64]), rank.number);
        let part = |offset, bytes| a.slice(offset, bytes).unwrap();
        refused_by_both(rank, &[Call::broadcast(Some(&a), &b, 1, U8, 2)], "root 2 is outside 0 to 1");
        refused(
            rank,
            &[Call::broadcast(None, &b, 1, U8, 1)],
            "rank 1, call 0 (broadcast): the root needs an input",
        );
        refused_by_both(rank, &[Call::send(&a, 1, U8, 5)], "peer 5 is outside");
        refused_by_both(rank, &[Call::all_gather(&a, &b, 33, U8)], "its output has 64 bytes, and needs 66");
        refused_by_both(rank, &[Call::all_gather(&a, &b, u64::MAX / 4, U32)], "overflows");
        refused_by_both(rank, &[Call::all_reduce(&part(0, 32), &part(8, 32), 32, U8, Sum)], "overlap");
        refused(
            rank,
            &[Call::all_gather(&part(0, 8), &a, 8, U8)],
            "rank 1, call 0 (allgather): its input and output overlap",
        );
        refused_by_both(rank, &[Call::all_reduce(&a, &b, 1, U8, PreMulSum)], "needs a scalar");
        refused_by_both(
            rank,
            &[Call::all_reduce(&a, &b, 8, U8, Sum), Call::all_reduce(&b, &b, 8, U8, Sum)],
            "use the same memory",
        );
        refused(
            rank,
            &[Call::all_reduce(&a, &b, 1 + u64::from(me), U8, Sum)],
            "rank 1 has allreduce of 2 u8",
        );
        refused(rank, &[Call::send(&a, 1, U8, 1 - me)], "nothing to match it");
        refused(
            rank,
            &[Call::all_to_all_v(&a, &b, &[1, 2], &[1, 1], U8)],
            "a receive count of 1 for the 2 sent",
        );
        refused_by_both(rank, &vec![Call::all_reduce(&a, &b, 0, U8, Sum); 2049], "over the limit of 2048");
        assert!(a.slice(60, 5).is_err());
    });
}

fn a_second_stream_is_refused(device: &Device) {
    on_ranks(device, 2, &Config::default(), |rank| {
        let (buffer, mut second) = (rank.buffer(&[1u32]), device.stream().unwrap());
        let double = rank
            .communicator
            .prepare(&[Call::all_reduce(&buffer, &buffer, 1, U32, Sum)], &Options::default())
            .unwrap();
        double.launch(&mut rank.stream).unwrap();
        assert!(
            matches!(double.launch(&mut second), Err(Error::Invalid(message)) if message.contains("another stream"))
        );
        rank.stream.synchronize().unwrap();
        double.launch(&mut second).unwrap();
        assert_eq!(second.read(&buffer).unwrap(), 4u32.to_ne_bytes());
        still_works(rank);
    });
}

fn a_stuck_operation_says_whom_it_waited_for(device: &Device) {
    let config = Config { timeout: Duration::from_millis(200), ..Config::default() };
    on_ranks(device, 2, &config, |rank| {
        let buffer = rank.buffer(&[1u32]);
        let sum = rank
            .communicator
            .prepare(&[Call::all_reduce(&buffer, &buffer, 1, U32, Sum)], &Options::default())
            .unwrap();
        if rank.number == 0 {
            sum.launch(&mut rank.stream).unwrap();
            assert_eq!(
                rank.stream.synchronize(),
                Err(Error::Timeout("rank 0 waited for data from rank 1".into()))
            );
            assert!(sum.launch(&mut rank.stream).is_err());
        }
    });
}

#[test]
fn mistakes_are_reported_on_the_host() {
    bad_arguments_are_refused(&Device::cpu());
    a_second_stream_is_refused(&Device::cpu());
    a_stuck_operation_says_whom_it_waited_for(&Device::cpu());
}

#[test]
#[ignore = "needs a GPU"]
fn mistakes_are_reported_on_the_gpu() {
    bad_arguments_are_refused(&gpu());
    a_second_stream_is_refused(&gpu());
    a_stuck_operation_says_whom_it_waited_for(&gpu());
    on_ranks(&gpu(), 2, &Config::default(), |rank| {
        let (own, host) = (rank.buffer(&[0u8; 4]), Device::cpu().alloc(4).unwrap());
        refused(
            rank,
            &[Call::all_reduce(&host, &own, 4, U8, Sum)],
            "its input is on the host, and the rank on GPU 0",
        );
        // SAFETY: the buffers outlive the wrappers, which are not used.
        let [wrong, right] =
            [&host, &own].map(|buffer| unsafe { Buffer::from_raw(&gpu(), buffer.address(), 4) });
        assert!(wrong.is_err() && right.is_ok());
    });
}

#[test]
fn a_bad_configuration_is_refused() {
    let config = Config { virtual_nodes: 3, ..Config::default() };
    assert!(Communicator::local(&vec![Device::cpu(); 2], &config).is_err());
    assert!(Communicator::local(&[], &Config::default()).is_err());
}

#[test]
fn a_caller_s_own_memory_can_be_a_buffer() {
    on_ranks(&Device::cpu(), 2, &Config::default(), |rank| {
        let mut values = [rank.number + 1; 5];
        // SAFETY: the array outlives the operation, which has ended on both ranks once the next one has.
        let buffer =
            unsafe { Buffer::from_raw(rank.communicator.device(), values.as_mut_ptr() as u64, 20) }.unwrap();
        rank.communicator.run(&[Call::all_reduce(&buffer, &buffer, 5, U32, Sum)], &mut rank.stream).unwrap();
        still_works(rank);
        assert_eq!(values, [3; 5]);
    });
}

#[test]
fn different_files_of_one_name_are_refused() {
    let text = include_str!("../../configs/allreduce-allpairs-4n.xml");
    on_ranks(&Device::cpu(), 4, &Config::default(), |rank| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("sum.xml");
        let own = text.replace("minBytes=\"0\"", &format!("minBytes=\"{}\"", rank.number / 3));
        std::fs::write(&path, own).unwrap();
        let options =
            Options { algorithm: Choice::Msccl(MscclFile::load(&path).unwrap()), ..Options::default() };
        let buffer = rank.buffer(&[1u32; 4]);
        let outcome = rank.communicator.prepare(&[Call::all_reduce(&buffer, &buffer, 4, U32, Sum)], &options);
        assert!(
            matches!(outcome, Err(Error::Invalid(message)) if message.contains("asks for msccl:sum (checksum"))
        );
    });
}
