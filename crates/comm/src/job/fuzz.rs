//! Fuzz targets for what a process hears from launchers and from other processes.

use std::io::Write;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use collbench_core::Error;
use collbench_testing::fuzz::{run, say};
use tokio::sync::mpsc::unbounded_channel;

use super::connection;
use super::handshake::{self, JobKey};
use super::launcher::LauncherInfo;
use super::message::{ControlMessage, Delivery, Down, LoggedCall, MessageAddress, Sequence, Up, encode};
use super::process_map::PackedMap;
use super::session::Session;
use super::store::KeyStore;

/// Every peer here has said all that it will say, so only a hang lasts this long.
const PATIENCE: Duration = Duration::from_secs(600);

/// A round of two processes, and what may go wrong after it.
fn conversation() -> Vec<(u8, Up)> {
    let messages = |to| vec![ControlMessage { to, bytes: [1, 2].into() }];
    let call = |rank, sequence| LoggedCall { rank, sequence, description: "sum".into() };
    vec![
        (1, Up::Open { group: 0, process_map: PackedMap::of(&[0, 1]) }),
        (0, Up::Contribute { group: 0, rank: 0, messages: messages(None) }),
        (1, Up::Contribute { group: 0, rank: 1, messages: messages(Some(0)) }),
        (1, Up::Overdue { group: 0, rank: 1, round: 1, waited: Duration::from_secs(1) }),
        (1, Up::Time),
        (1, Up::Send { group: 0, address: MessageAddress { from: 1, to: 0, tag: 0 }, bytes: [1].into() }),
        (1, Up::Calls { group: 0, calls: vec![call(1, Sequence::Transfers { from: 1, to: 0 })] }),
        (0, Up::Calls { group: 0, calls: vec![call(0, Sequence::Collectives)] }),
        (0, Up::AwaitMatch { group: 0, rank: 0, ticket: 1 }),
        (0, Up::MatchOverdue { group: 0, rank: 0 }),
        (1, Up::Fail { group: 0, error: Error::Failed("no".into()) }),
        (1, Up::Left { group: 0, rank: 1 }),
        (1, Up::Goodbye),
    ]
}

#[test]
fn fuzz_control_messages() {
    let finished =
        Down::Finished { group: 0, deliveries: vec![Delivery { to: None, from: 0, bytes: [1].into() }] };
    let down = [Down::deflated(&encode(&finished).unwrap()).unwrap(), finished, Down::Abort { group: 0 }];
    run(&[&encode(&conversation()).unwrap(), &encode(&down.to_vec()).unwrap()], |bytes| {
        let (coordinator, follower) =
            (Session::coordinating(3), Session::following(1, unbounded_channel().0));
        let _groups = [&coordinator, &follower].map(|session| session.open(0, [0, 1].into()));
        for (from, message) in postcard::from_bytes::<Vec<(u8, Up)>>(bytes).unwrap_or_default() {
            coordinator.receive(u32::from(from % 3), message);
        }
        postcard::from_bytes::<Vec<Down>>(bytes).into_iter().flatten().for_each(|it| follower.deliver(it));
    });
}

/// The first byte says who listens: either side of the handshake, or the reader of frames.
#[test]
fn fuzz_control_socket() {
    let frame = |(_, message): &(u8, Up)| {
        let body = encode(message).unwrap();
        [&(body.len() as u32).to_le_bytes(), &body[..], &[0; 4]].concat()
    };
    let frames = Vec::from_iter([2].into_iter().chain(conversation().iter().flat_map(frame)));
    let greeting = [&b"\x01collbench\0\0\0\x02\0\0\0"[..], &[0; 56]].concat();
    let (listener, key) = (TcpListener::bind("127.0.0.1:0").unwrap(), JobKey::new(&[b"secret"]));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    run(&[&[0; 57], &greeting, &frames], |bytes| {
        let Some((role, said)) = bytes.split_first() else { return };
        let ours = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let _theirs = say(&listener, said);
        ours.set_nonblocking(true).unwrap();
        runtime.block_on(async {
            let mut socket = tokio::net::TcpStream::from_std(ours).unwrap();
            match role % 3 {
                0 => assert!(!matches!(
                    handshake::admit(&mut socket, &key, 2, PATIENCE, |_| true).await,
                    Ok(Some(_))
                )),
                1 => assert!(handshake::enter(&mut socket, &key, 1, 2, PATIENCE).await.is_err()),
                _ => assert!(
                    connection::serve(socket, unbounded_channel().1, PATIENCE, 2, |_: Up| true)
                        .await
                        .is_err()
                ),
            }
        });
    });
}

#[test]
fn fuzz_launchers() {
    let seeds: [&[u8]; 4] = [
        b"SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=a[08-09,3]-b[1],c PMI_FD=9",
        b"RANK=0 WORLD_SIZE=2 MASTER_ADDR=::1 MASTER_PORT=1 OMPI_COMM_WORLD_SIZE=2 PMI_SIZE=2 PMI_RANK=0",
        b"cmd=init rc=0\ncmd=my_kvsname kvsname=a\ncmd=barrier_out\ncmd=get_result rc=0 value=b\ncmd=finalize_ack\n",
        b"\x01\0\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0ab",
    ];
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let torch = KeyStore::Torch { address: listener.local_addr().unwrap().to_string() };
    let is_answered =
        |store: &KeyStore| !matches!(store.share(1, "job", None, PATIENCE), Err(Error::Timeout(_)));
    run(&seeds, |bytes| {
        let text = String::from_utf8_lossy(bytes);
        let variable =
            |name: &str| text.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        if let Ok(Some(launch)) = LauncherInfo::detect(&|name| variable(name).map(String::from)) {
            assert!(launch.process < launch.processes);
        }
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(bytes).and_then(|()| theirs.shutdown(Shutdown::Write)).unwrap();
        assert!(is_answered(&KeyStore::Pmi { descriptor: ours.into_raw_fd() }));
        std::thread::scope(|scope| {
            let _server = scope.spawn(|| say(&listener, bytes));
            assert!(is_answered(&torch));
        });
    });
}
