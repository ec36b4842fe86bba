//! A process that a test has started, and that never outlives it.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use tempfile::NamedTempFile;

use crate::wait_until;

pub const LISTENING: &str = "0A";
pub const ESTABLISHED: &str = "01";

pub struct Process {
    child: Child,
    output: [NamedTempFile; 2],
}

pub struct Ended {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    /// It leads a process group, by which whatever it starts can be found.
    pub fn start(mut command: Command) -> Self {
        let output = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let [stdout, stderr] = output.each_ref().map(|file| file.reopen().unwrap());
        // SAFETY: both calls may be made between fork and exec.
        unsafe {
            command.pre_exec(|| {
                // A shell's background jobs inherit it as ignored.
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                // In case the test itself is killed.
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            })
        };
        let child = command.stdin(Stdio::null()).stdout(stdout).stderr(stderr).process_group(0).spawn();
        Self { child: child.unwrap_or_else(|cause| panic!("{command:?}: {cause}")), output }
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: the child has not been waited for, so the number is still its own.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, signal) }, 0);
    }

    /// What it has in memory, apart from files such as its program.
    pub fn own_memory_kib(&self) -> u64 {
        self.status_kib("RssAnon:")
    }

    /// The most that it has had in memory so far.
    pub fn peak_memory_kib(&self) -> u64 {
        self.status_kib("VmHWM:")
    }

    fn status_kib(&self, name: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(name)).expect("it has ended");
        line.trim_end_matches("kB").trim().parse().unwrap()
    }

    /// What it has written to standard output and to standard error so far.
    pub fn said(&self) -> [String; 2] {
        self.output.each_ref().map(|file| String::from_utf8_lossy(&std::fs::read(file).unwrap()).into())
    }

    /// Waits for it, and for everything that it has started, to end by itself.
    pub fn wait(mut self) -> Ended {
        wait_until("a process ends", || self.child.try_wait().unwrap().is_some());
        wait_until("its children end", || !self.has_living_members());
        let status = self.child.wait().unwrap();
        let [stdout, stderr] = self.said();
        Ended { status, stdout, stderr }
    }

    fn has_living_members(&self) -> bool {
        let group = self.child.id().to_string();
        std::fs::read_dir("/proc").unwrap().flatten().any(|entry| {
            let stat = std::fs::read_to_string(entry.path().join("stat")).unwrap_or_default();
            let fields = Vec::from_iter(stat.rsplit(") ").next().unwrap_or_default().split(' '));
            fields.get(2) == Some(&group.as_str()) && fields[0] != "Z"
        })
    }

    /// What its descriptors lead to.
    pub fn descriptors(&self) -> BTreeSet<String> {
        let entries = std::fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap().flatten();
        entries.filter_map(|entry| Some(std::fs::read_link(entry.path()).ok()?.to_str()?.into())).collect()
    }

    /// The own addresses of its TCP sockets in a state. An IPv6 socket shows as the unspecified address.
    pub fn sockets(&self, state: &str) -> Vec<SocketAddrV4> {
        let read = |table| std::fs::read_to_string(format!("/proc/{}/net/{table}", self.child.id()));
        let (tables, own) =
            (["tcp", "tcp6"].map(|table| read(table).unwrap_or_default()).concat(), self.descriptors());
        let lines = tables.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        let address = |fields: Vec<&str>| {
            let (host, port) = fields[1].split_once(':').unwrap();
            let host = u32::from_str_radix(host, 16).ok().filter(|_| host.len() == 8).unwrap_or(0);
            SocketAddrV4::new(Ipv4Addr::from(host.to_ne_bytes()), u16::from_str_radix(port, 16).unwrap())
        };
        // A table that changes while it is read may show a socket twice.
        let mut unseen = own;
        lines
            .filter(|fields| fields[3] == state && unseen.remove(&format!("socket:[{}]", fields[9])))
            .map(address)
            .collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            // SAFETY: the child is alive, so the group with its number is the one that it leads.
            unsafe { libc::killpg(self.child.id() as i32, libc::SIGKILL) };
            let _ = self.child.wait();
        }
        if std::thread::panicking() {
            eprintln!("{}", std::fs::read_to_string(self.output[1].path()).unwrap_or_default());
        }
    }
}

impl Ended {
    /// It has exited with `code`, and has said `message` on standard error.
    #[track_caller]
    pub fn assert(&self, code: i32, message: &str) {
        let is_as_expected = self.status.code() == Some(code) && self.stderr.contains(message);
        assert!(is_as_expected, "expected {code} and {message:?}, got {} and:\n{}", self.status, self.stderr);
    }
}
