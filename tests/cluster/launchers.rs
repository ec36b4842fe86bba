//! Sweeps under a real Slurm of two nodes, and under both mpiruns.

use serde_json::json;

use crate::network::Network;
use crate::process::{Ended, Process};
use crate::{SMALL, Site, binary, config, wait_until};

const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe";

struct Slurm {
    _daemons: Vec<Process>,
    network: Network,
    folder: tempfile::TempDir,
}

impl Slurm {
    fn start() -> Self {
        let (network, folder) = (Network::new(2), tempfile::tempdir().unwrap());
        let path = folder.path().to_str().unwrap();
        std::fs::write(folder.path().join("slurm.conf"), include_str!("slurm.conf").replace("FOLDER", path))
            .unwrap();
        std::fs::write(folder.path().join("cgroup.conf"), "CgroupPlugin=cgroup/v1\n").unwrap();
        let set_up = "chmod 755 .; mkdir state spool-n1 spool-n2 tmp-n1 tmp-n2; head -c 128 /dev/urandom > key; chmod 600 key";
        let munge = format!(
            "munged -F -f --key-file {path}/key --socket {path}/munge.sock --pid-file {path}/munge.pid --seed-file {path}/seed"
        );
        let mut slurm = Self { _daemons: Vec::new(), network, folder };
        slurm.run(set_up).assert(0, "");
        slurm.start_daemon(1, &munge);
        wait_until("munge listens", || slurm.folder.path().join("munge.sock").exists());
        [(1, "slurmctld -D"), (1, "slurmd -D"), (2, "slurmd -D")]
            .iter()
            .for_each(|&(host, line)| slurm.start_daemon(host, line));
        wait_until("both nodes are idle", || slurm.run("sinfo -h -t idle -o %D").stdout.trim() == "2");
        slurm
    }

    /// A daemon gets process numbers of its own, so that whatever it starts dies with it.
    fn start_daemon(&mut self, host: usize, line: &str) {
        self._daemons
            .push(self.on(host, &format!("exec unshare --pid --fork --kill-child --mount-proc {line}")));
    }

    fn on(&self, host: usize, script: &str) -> Process {
        let mut command = self.network.on(host, script);
        command.env("SLURM_CONF", self.folder.path().join("slurm.conf")).current_dir(&self.folder);
        Process::start(command)
    }

    fn run(&self, script: &str) -> Ended {
        self.on(1, script).wait()
    }
}

/// Checks a sweep that `launch` has run, and gives each rank's host.
#[track_caller]
fn check(launcher: &str, met: &str, launch: impl FnOnce(&str) -> Ended) -> String {
    let site = Site::new();
    launch(&site.sweep(SMALL)).assert(0, "");
    let info = site.info();
    assert_eq!((site.distinct("status"), site.rows().len()), (vec!["ok".into()], 6));
    assert_eq!([&info["job"]["launcher"], &info["job"]["met"]], [&json!(launcher), &json!(met)]);
    let hosts = info["devices"].as_array().unwrap().iter().map(|device| device["host"].as_str().unwrap());
    Vec::from_iter(hosts).join(" ")
}

const BY_PMI: &str = "through PMI, with a secret from it";
const BY_PMIX: &str = "through PMIx, with a secret from it";

#[test]
#[ignore = "needs root, Slurm and both mpiruns"]
fn real_slurm_runs_sweeps_on_two_nodes() {
    let slurm = &Slurm::start();
    let under = |launcher: &'static str| move |sweep: &str| slurm.run(&format!("{launcher} {sweep}"));
    let uneven = "n1 n1 n1 n2";
    assert_eq!(check("srun", "at n1, with no secret", under("srun -N2 -n4 --mpi=none")), uneven);
    assert_eq!(check("srun", BY_PMI, under("srun -N2 -n4 --mpi=pmi2")), uneven);
    assert_eq!(check("srun", BY_PMIX, under("srun -N2 -n4 --mpi=pmix")), uneven);
    let cyclic = under("COLLBENCH_TOKEN=x srun -N2 -n4 --ntasks-per-node 2 -m cyclic");
    assert_eq!(check("srun", "at n1, with COLLBENCH_TOKEN", cyclic), "n1 n2 n1 n2");
    assert_eq!(check("srun", "at 127.0.0.1, with no secret", under("srun -w n2 -n2")), "n2 n2");
    let mpich = under("salloc -N2 --ntasks-per-node 2 mpirun.mpich -n 3");
    assert_eq!(check("MPICH", BY_PMI, mpich), "n1 n1 n2");
    let open_mpi =
        |sweep: &str| slurm.run(&format!("salloc -N2 --ntasks-per-node 2 {OPEN_MPI} -n 3 {sweep}"));
    assert_eq!(check("Open MPI", BY_PMIX, open_mpi), "n1 n1 n2");

    let (site, script) = (Site::new(), config("sweep.sbatch"));
    let variables = format!("COLLBENCH={} OUT={} REQUIRE=", binary(), site.out().display());
    slurm.run(&format!("{variables} sbatch --wait -N2 -o log {} {SMALL}", script.display())).assert(0, "");
    let log = std::fs::read_to_string(slurm.folder.path().join("log")).unwrap();
    assert!(
        log.contains("They met at n1, with COLLBENCH_TOKEN") && log.contains("The nodes are alike"),
        "{log}"
    );
    assert_eq!(site.distinct("status nodes transport"), ["ok 2 tcp"]);
}

#[test]
#[ignore = "needs root and Slurm"]
fn real_slurm_runs_a_watcher_for_each_task_and_their_records_name_the_missing_rank() {
    let slurm = Slurm::start();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/peers/watched_job.c");
    slurm.run(&format!("cc {source} -ldl -o job")).assert(0, "");
    let task = "sh -c './job 4 $SLURM_PROCID 1 steps=5 chain=3 until=go exit=3'";
    let job = slurm.on(1, &format!("srun -N2 -n4 {} watch --hang-after 1s --out out -- {task}", binary()));
    let verdict = || slurm.run(&format!("{} job out", binary())).stdout;
    wait_until("rank 3 is named", || verdict().contains("rank 3 on n2, missing"));
    slurm.run("touch go").assert(0, "");
    job.wait().assert(3, "The job is stuck");
    assert!(verdict().contains("stuck on rank 3."), "{}", verdict());
}

#[test]
#[ignore = "needs root and both mpiruns"]
fn real_mpiruns_run_sweeps_on_one_host() {
    // Open MPI listens on every interface.
    let network = Network::new(1);
    let under = |launcher: &str, sweep: &str| {
        Process::start(network.on(1, &format!("{launcher} -n 3 {sweep}"))).wait()
    };
    assert_eq!(check("Open MPI", BY_PMIX, |sweep| under(OPEN_MPI, sweep)), "n1 n1 n1");
    assert_eq!(check("MPICH", BY_PMI, |sweep| under("mpirun.mpich", sweep)), "n1 n1 n1");
}
