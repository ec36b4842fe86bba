//! Ranks that join by a unique id, and sub-communicators. Threads stand in for the processes.

use collbench::DataType::U32;
use collbench::ReduceOp::Sum;
use collbench::{Call, Communicator, Config, Device, Options, UniqueId};

use crate::running::{a_long_mixed_group, any_call_on_any_buffers};
use crate::{Rank, gpu, on_ranks};

fn joined(device: &Device, ranks: u32, work: impl Fn(&mut Rank) + Sync) {
    let bytes = UniqueId::on(std::net::Ipv4Addr::LOCALHOST.into()).unwrap().to_bytes();
    std::thread::scope(|scope| {
        for number in 0..ranks {
            let work = &work;
            scope.spawn(move || {
                let (id, stream) = (UniqueId::from_bytes(&bytes).unwrap(), device.stream().unwrap());
                let communicator =
                    Communicator::from_id(id, number, ranks, device, &Config::default()).unwrap();
                work(&mut Rank { communicator, stream, number });
            });
        }
    });
}

fn every_call_works(device: &Device) {
    joined(device, 3, |rank| {
        any_call_on_any_buffers(rank, 200_000);
        a_long_mixed_group(rank);
    });
}

#[test]
fn every_call_works_after_joining_by_an_id() {
    every_call_works(&Device::cpu());
}

#[test]
#[ignore = "needs a GPU"]
fn every_call_works_after_joining_by_an_id_on_the_gpu() {
    every_call_works(&gpu());
}

#[test]
fn launches_in_different_orders_are_named_between_processes() {
    joined(&Device::cpu(), 2, |rank| {
        let buffers = [rank.buffer(&[1u32]), rank.buffer(&[2u32])];
        let sums = buffers.map(|it| {
            rank.communicator.prepare(&[Call::all_reduce(&it, &it, 1, U32, Sum)], &Options::default())
        });
        let launched = sums[rank.number as usize].as_ref().unwrap().launch(&mut rank.stream);
        let message = launched.and_then(|()| rank.stream.synchronize()).unwrap_err().to_string();
        assert!(
            message.contains("rank 0 has operation 0") && message.contains("rank 1 has operation 1"),
            "{message}"
        );
    });
}

#[test]
fn an_id_that_is_foreign_or_used_is_refused() {
    assert!(UniqueId::from_bytes(&[0; UniqueId::BYTES]).is_err());
    let id = UniqueId::on(std::net::Ipv4Addr::LOCALHOST.into()).unwrap();
    let join = || Communicator::from_id(id, 0, 1, &Device::cpu(), &Config::default()).map(drop);
    assert!(join().is_ok() && join().unwrap_err().to_string().contains("serves one communicator"));
}

#[test]
fn a_split_orders_its_ranks_by_their_keys() {
    on_ranks(&Device::cpu(), 5, &Config { virtual_nodes: 2, ..Config::default() }, |rank| {
        let (me, input, output) = (rank.number, rank.buffer(&[rank.number]), rank.buffer(&[0u32; 2]));
        let part =
            rank.communicator.split((me < 4).then_some(me % 2), -(me as i32), &Config::default()).unwrap();
        assert_eq!(
            part.as_ref().map(Communicator::rank),
            [Some(1), Some(1), Some(0), Some(0), None][me as usize]
        );
        if let Some(mut part) = part {
            part.run(&[Call::all_gather(&input, &output, 1, U32)], &mut rank.stream).unwrap();
            assert_eq!(rank.read::<u32>(&output), [me % 2 + 2, me % 2]);
        }
    });
}

/// This test starts itself twice, as a launcher would.
#[test]
fn processes_join_from_their_launcher() {
    if std::env::var_os("WORLD_SIZE").is_some() {
        let mut communicator =
            Communicator::from_launcher(|_| Ok(Device::cpu()), &Config::default()).unwrap();
        let mut stream = Device::cpu().stream().unwrap();
        let buffer = communicator.device().upload(&(communicator.rank() + 5).to_ne_bytes()).unwrap();
        communicator.run(&[Call::all_reduce(&buffer, &buffer, 1, U32, Sum)], &mut stream).unwrap();
        return assert_eq!(stream.read(&buffer).unwrap(), 11u32.to_ne_bytes());
    }
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let start = |rank| {
        let mut process = std::process::Command::new(std::env::current_exe().unwrap());
        process
            .args(["--exact", "joining::processes_join_from_their_launcher"])
            .stdout(std::process::Stdio::piped());
        process.envs([
            ("RANK", rank),
            ("WORLD_SIZE", "2"),
            ("MASTER_ADDR", "127.0.0.1"),
            ("MASTER_PORT", &port),
        ]);
        process.env("NCCL_SOCKET_IFNAME", "lo").spawn().unwrap()
    };
    for process in ["0", "1"].map(start) {
        let printed = String::from_utf8(process.wait_with_output().unwrap().stdout).unwrap();
        assert!(printed.contains("1 passed"), "{printed}");
    }
}
