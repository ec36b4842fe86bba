//! Jobs of threads, and jobs whose processes are played by threads that meet over loopback.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;

use collbench_core::threads::on_threads;

use super::*;

const LONG: Duration = Duration::from_secs(60);

fn free_address() -> String {
    // A port that was free a moment ago may be taken by now, but nobody else uses this corner of loopback.
    format!("127.{}.{}.{}:19000", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255))
}

fn join(address: &str, process: u32, processes: u32, join_timeout: Duration) -> Result<Job> {
    let (rendezvous, process, processes) = (Some(address.into()), Some(process), Some(processes));
    Job::join(
        &JoinOptions { rendezvous, process, processes, join_timeout, timeout: LONG },
        &Settings::default(),
    )
}

/// The ranks of a job whose processes have these numbers of them.
pub fn spread(counts: &[u32]) -> Vec<Job> {
    let address = free_address();
    let expand = |(process, &count)| join(&address, process, counts.len() as u32, LONG)?.expand(count);
    on_threads((0..).zip(counts), expand).into_iter().flat_map(Result::unwrap).collect()
}

fn connect(address: &str) -> TcpStream {
    std::iter::repeat_with(|| TcpStream::connect(address)).find_map(Result::ok).unwrap()
}

#[test]
fn rounds_deliver_in_rank_order() {
    for jobs in [Job::local(5, LONG), spread(&[2, 1, 2])] {
        on_threads(jobs, |job| {
            for round in 0..50 {
                assert_eq!(job.all_gather(&(job.rank() + round)).unwrap(), Vec::from_iter(round..round + 5));
            }
            let given: Vec<_> = (0..5).map(|to| (job.rank(), to)).collect();
            assert_eq!(
                job.all_to_all(&given).unwrap(),
                Vec::from_iter((0..5).map(|from| (from, job.rank())))
            );
            assert_eq!(job.gather(&job.rank()).unwrap().len(), if job.rank() == 0 { 5 } else { 0 });
            assert_eq!(job.broadcast(|| vec![7u8; 3 << 20]).unwrap(), vec![7; 3 << 20]);
            let outcome = if job.rank() < 3 { Ok(()) } else { Err(Error::Invalid(job.rank().to_string())) };
            assert_eq!(job.all_ok(outcome), Err(Error::Invalid("3".into())));
        });
    }
}

#[test]
fn reductions_and_single_messages_are_the_same_in_small_jobs_and_large() {
    for counts in [[2, 1, 2], [30, 1, MAX_ALL_GATHERING_RANKS]] {
        on_threads(spread(&counts), |job| {
            let (rank, ranks) = (job.rank(), job.ranks());
            assert_eq!(job.reduce(&rank, |all| all), Ok(Vec::from_iter(0..ranks)));
            let outcome = if rank < 3 { Ok(()) } else { Err(Error::Invalid(rank.to_string())) };
            assert_eq!(job.all_ok(outcome), Err(Error::Invalid("3".into())));
            let given = job.send_to((rank > 0).then_some((rank % 2 + 3, rank))).unwrap();
            assert_eq!(given, Vec::from_iter((1..ranks).filter(|from| from % 2 + 3 == rank)));
        });
    }
}

/// The bytes that the coordinator takes in and sends out while every rank opens a group, reduces, and ends the job.
fn traffic(processes: u32, ranks_each: u32) -> usize {
    let (mut state, mut bytes) = (coordinator::CoordinatorState::new(processes), 0);
    let map = process_map::PackedMap::of(&Vec::from_iter(
        (0..processes * ranks_each).map(|rank| rank / ranks_each),
    ));
    let say = |to| vec![ControlMessage { to, bytes: [7; 30].into() }];
    let steps: [&dyn Fn(u32) -> Up; 4] = [
        &|_| Up::Open { group: 1, process_map: map.clone() },
        &|rank| Up::Contribute { group: 1, rank, messages: say(Some(0)) },
        &|rank| Up::Contribute { group: 1, rank, messages: if rank == 0 { say(None) } else { Vec::new() } },
        &|_| Up::End(Ending { error: Error::Failed("interrupted".into()), is_wanted: true }),
    ];
    for (step, answers) in steps.into_iter().zip([0, processes, processes, processes]) {
        let mut out = Vec::new();
        for rank in 0..processes * ranks_each {
            bytes += encode(&step(rank)).unwrap().len();
            state.receive(rank / ranks_each, step(rank), &mut out).unwrap();
        }
        assert_eq!(out.iter().map(|(to, _)| to.len() as u32).sum::<u32>(), answers);
        bytes += out.iter().map(|(to, message)| to.len() * encode(message).unwrap().len()).sum::<usize>();
    }
    bytes
}

#[test]
fn the_coordinators_traffic_for_a_rank_does_not_grow_with_the_job() {
    for (processes, ranks_each) in [(256, 1), (2048, 8), (16_384, 1)] {
        let for_a_rank = traffic(processes, ranks_each) / (processes * ranks_each) as usize;
        assert!(for_a_rank < 200, "{for_a_rank} bytes with {processes} processes");
    }
}

#[test]
fn a_missing_rank_is_named() {
    let jobs = Job::local(2, Duration::from_millis(10));
    assert!(
        matches!(jobs[0].all_gather(&()), Err(Error::Timeout(message)) if message.contains("for rank 1"))
    );
    for mut jobs in [Job::local(2, LONG), spread(&[1, 1])] {
        jobs.pop();
        assert_eq!(jobs[0].all_gather(&()), Err(Error::Failed("rank 1 has left".into())));
    }
}

#[test]
fn parts_of_a_job_run_and_fail_apart() {
    on_threads(spread(&[1, 2, 1]), |job| {
        let part = job.split(u64::from(job.rank() % 2)).unwrap();
        assert_eq!((part.rank(), part.ranks()), (job.rank() / 2, 2));
        let (tell, aborted) = mpsc::channel();
        part.on_abort(move || tell.send(()).unwrap());
        let planted = Error::Failed("planted".into());
        if job.rank() == 3 {
            part.abort_flag().fail(planted.clone());
        }
        if job.rank() % 2 == 1 {
            aborted.recv_timeout(LONG).unwrap();
            assert_eq!(part.all_gather(&()), Err(planted));
        }
        job.all_gather(&()).unwrap();
        if job.rank() % 2 == 0 {
            assert_eq!(part.all_gather(&job.rank()).unwrap(), [0, 2]);
            assert!(aborted.try_recv().is_err());
        }
    });
}

#[test]
fn an_abort_reaches_every_rank_and_rounds_go_on() {
    on_threads(spread(&[2, 2]), |job| {
        let (tell, aborted) = mpsc::channel();
        job.on_abort(move || tell.send(()).unwrap());
        if job.rank() == 3 {
            assert!(job.abort_flag().raise());
        }
        aborted.recv_timeout(LONG).unwrap();
        assert!(!job.abort_flag().raise());
        job.all_gather(&()).unwrap();
    });
}

#[test]
fn a_process_takes_leave_while_its_ranks_are_still_held() {
    let planted = Error::Failed("planted".into());
    for failure in [None, Some(planted)] {
        let address = free_address();
        let heard = on_threads(0..2, |process| {
            let processes = join(&address, process, 2, LONG).unwrap();
            let held = processes.expand(1).unwrap().remove(0);
            assert_eq!(held.broadcast(|| vec![7u8; 1 << 20]).unwrap().len(), 1 << 20);
            if process == 1 {
                return held.all_gather(&()).err();
            }
            processes.disconnect(failure.clone());
            std::mem::forget(held);
            None
        });
        let heard = heard[1].as_ref().unwrap().to_string();
        assert!(
            heard.ends_with(if failure.is_some() { ": planted" } else { "process 0 has left" }),
            "{heard}"
        );
    }
}

#[test]
fn those_that_do_not_come_are_named() {
    let address = free_address();
    let late = Error::Timeout("processes 1, 2 did not join within 100ms".into());
    assert_eq!(join(&address, 0, 3, Duration::from_millis(100)).err(), Some(late));
    let error = join(&address, 1, 3, Duration::from_millis(100)).err().unwrap().to_string();
    assert!(error.starts_with(&format!("process 0 did not answer at {address} within 100ms")), "{error}");
}

#[test]
fn strangers_neither_join_nor_stall() {
    let address = free_address();
    std::thread::scope(|scope| {
        let first = scope.spawn(|| join(&address, 0, 2, LONG)?.all_gather(&0));
        let _silent: Vec<_> = (0..300).map(|_| connect(&address)).collect();
        let mut guesser = connect(&address);
        // A claim to be process 1 of 2, with a proof of zeros.
        guesser.write_all(&[&[1, 0, 0, 0, 2][..], &[0; 51]].concat()).unwrap();
        guesser.read_to_end(&mut Vec::new()).unwrap();
        let refusal = join(&address, 1, 3, LONG).err().unwrap().to_string();
        assert!(refusal.ends_with("its job has 2 processes, and this one was told of 3"), "{refusal}");
        assert_eq!(join(&address, 1, 2, LONG).unwrap().all_gather(&1), Ok(vec![0, 1]));
        assert_eq!(first.join().unwrap(), Ok(vec![0, 1]));
    });
}

#[test]
fn a_process_that_has_made_its_claim_waits_for_a_busy_coordinator() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (listener, key) = (TcpListener::bind("127.0.0.1:0").unwrap(), handshake::JobKey::new(&[b"secret"]));
    let (calling, time) =
        (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), Duration::from_secs(1));
    let outcomes =
        on_threads([listener.accept().unwrap().0, calling].into_iter().zip(0..), |(socket, process)| {
            socket.set_nonblocking(true).unwrap();
            let slowly = |_| {
                std::thread::sleep(2 * time);
                true
            };
            runtime().block_on(async {
                let socket = &mut tokio::net::TcpStream::from_std(socket).unwrap();
                match process {
                    0 => handshake::admit(socket, &key, 2, time, slowly).await.unwrap() == Some(1),
                    _ => handshake::enter(socket, &key, 1, 2, time).await.is_ok(),
                }
            })
        });
    assert_eq!(outcomes, [true; 2]);
}

#[test]
fn a_line_trusts_neither_lengths_nor_bodies() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let verdict = |bytes: &[u8]| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        peer.write_all(bytes).unwrap();
        let socket = listener.accept().unwrap().0;
        socket.set_nonblocking(true).unwrap();
        let (_sender, queue) = tokio::sync::mpsc::unbounded_channel();
        let serve = async {
            let socket = tokio::net::TcpStream::from_std(socket).unwrap();
            connection::serve(socket, queue, Duration::from_millis(200), 2, |_: Up| true).await
        };
        runtime.block_on(serve).unwrap_err()
    };
    assert!(verdict(&[0xff; 4]).contains("over the limit"));
    assert!(verdict(&[0, 0, 0, 0x40, 1]).contains("silent for 200ms"));
    // A contribution whose list claims 2^56 control messages.
    assert!(
        verdict(&[12, 0, 0, 0, 1, 0, 0, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 1])
            .contains("malformed")
    );
}
