//! `collbench watch` around a job that drives the plugin as NCCL does. `tests/peers/watched_job.c` lists its actions.

#[allow(dead_code, reason = "only Prometheus is needed")]
#[path = "export/peers.rs"]
mod peers;
#[path = "peers/stand_in.rs"]
mod stand_in;

use std::fs::File;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use peers::{Prometheus, eventually, free_address, get, script};
use serde_json::{Value, json};
use tempfile::TempDir;

static JOB: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("watched_job");
    let mut compiler = Command::new("cc");
    compiler.args(["tests/peers/watched_job.c", "-O1", "-ldl", "-o"]).arg(&program);
    assert!(compiler.status().unwrap().success());
    program
});

/// A folder in which commands run. Jobs wait for its file `go`, which dropping it makes.
struct Site(TempDir);

struct Watch {
    process: Child,
    log: PathBuf,
    address: String,
}

impl Site {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn collbench(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_collbench"));
        command.args(words.split_whitespace()).current_dir(&self.0).env("TMPDIR", self.0.path());
        command
    }

    /// The job's ranks, its first rank here and their count come before its actions.
    fn watch(&self, flags: &str, job: &str) -> Watch {
        let address = free_address();
        let log = self.path(&address);
        let mut command = self.collbench(&format!("watch --listen {address} --name j {flags} --"));
        command.arg(&*JOB).args(job.split_whitespace()).stderr(File::create(&log).unwrap());
        Watch { process: command.spawn().unwrap(), log, address }
    }

    fn make(&self, name: &str) {
        File::create(self.path(name)).unwrap();
    }

    fn wait_for(&self, name: &str) {
        eventually(name, || self.path(name).exists().then_some(()));
    }

    /// The exit code and the document of `job out`.
    fn judge(&self) -> (i32, Value) {
        let output = self.collbench("job out --json").output().unwrap();
        (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap())
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.make("go");
    }
}

impl Watch {
    fn said(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    fn wait_to_say(&self, text: &str) {
        eventually(text, || self.said().contains(text).then_some(()));
    }

    /// The metrics, once they have this line.
    fn metrics_with(&self, line: &str) -> String {
        eventually(line, || get(&self.address, "/metrics").filter(|text| text.lines().any(|it| it == line)))
    }

    fn signal(&self, signal: i32) {
        // SAFETY: the process is our child, and has not been waited for.
        assert_eq!(unsafe { libc::kill(self.process.id() as i32, signal) }, 0);
    }

    fn end(mut self) -> (ExitStatus, String) {
        (self.process.wait().unwrap(), self.said())
    }
}

fn suspects(job: &Value) -> Value {
    job["suspects"].as_array().unwrap().iter().map(|it| json!([it["rank"], it["kind"]])).collect()
}

/// The value of the one series whose line has all these parts.
fn value(metrics: &str, name: &str, parts: &[&str]) -> f64 {
    let start = format!("collbench_job_{name}{{");
    let is_it = |line: &&str| line.starts_with(&start) && parts.iter().all(|part| line.contains(part));
    let [line] = Vec::from_iter(metrics.lines().filter(is_it))[..] else {
        panic!("{name} {parts:?} in {metrics}")
    };
    line.rsplit_once(' ').unwrap().1.parse().unwrap()
}

fn ended(rank: u32, count: u32) -> String {
    format!(
        r#"collbench_job_last_call_ended{{run="j",rank="{rank}",communicator="0xa0",position="{rank}"}} {count}"#
    )
}

#[test]
fn a_healthy_job_is_counted_exactly_and_its_records_are_a_workload() {
    let site = Site::new();
    let watch = site.watch("--out out --hang-after 1s", "4 0 4 steps=51 until=go");
    let [.., metrics] = [0, 1, 2, 3].map(|rank| watch.metrics_with(&ended(rank, 102)));
    let all_reduce = [
        r#"ranks="4",nodes="1",collective="allreduce",size="4194304",algorithm="ring",protocol="simple",channels="2""#,
    ];
    assert_eq!(value(&metrics, "calls_total", &all_reduce), 51.0);
    assert_eq!(value(&metrics, "gpu_seconds_total", &all_reduce), 0.0051);
    assert_eq!(value(&metrics, "bus_bytes_total", &all_reduce), 51.0 * 1.5 * f64::from(3 << 20));
    assert_eq!(value(&metrics, "calls_total", &["0xb1", r#""allgather",size="2097152""#]), 51.0);
    assert_eq!(value(&metrics, "rank_gpu_seconds_total", &[r#"rank="3""#]), 0.00918);
    assert_eq!(value(&metrics, "rank_waiting_seconds_total", &[r#"rank="3""#]), 0.0);
    // One all-reduce in 17 is sampled.
    assert_eq!(value(&metrics, "proxy_step_bytes_total", &[r#"rank="3",direction="send""#]), 3.0 * 4096.0);

    // All ranks pause for longer than the threshold, as for a checkpoint.
    std::thread::sleep(Duration::from_secs(3));
    site.make("go");
    assert_eq!(watch.end(), (ExitStatus::default(), String::new()));
    let (code, job) = site.judge();
    let traffic = json!([
        {"collective": "allreduce", "ranks": 4, "dtype": "bf16", "bytes": 3 << 20, "calls": 51},
        {"collective": "allgather", "ranks": 2, "dtype": null, "bytes": 2 << 20, "calls": 51},
        {"collective": "alltoall", "ranks": 4, "dtype": "f32", "bytes": 16 << 10, "calls": 51},
    ]);
    assert_eq!((code, &job["ranks"], &job["traffic"], suspects(&job)), (0, &json!(4), &traffic, json!([])));
    let plan = site.collbench("sweep --workload out --ranks 4 --backend cpu --dry-run").output().unwrap();
    let plan = String::from_utf8_lossy(&[plan.stdout, plan.stderr].concat()).into_owned();
    assert!(["allreduce", "allgather", "alltoall"].iter().all(|name| plan.contains(name)), "{plan}");
}

#[test]
fn the_calls_of_one_launch_share_its_time_and_are_held_against_no_rule() {
    let site = Site::new();
    std::fs::write(site.path("rules"), "allreduce,0,-1,tree,ll,0,1,2\n").unwrap();
    let watch = site.watch("--rules rules", "2 0 1 batch=3 until=go");
    let metrics = watch.metrics_with(&ended(0, 3));
    assert_eq!(value(&metrics, "calls_total", &[]), 3.0);
    assert_eq!(value(&metrics, "calls_total", &[r#"rule="""#]), 3.0);
    assert_eq!(value(&metrics, "gpu_seconds_total", &[]), 120e-6);
    site.make("go");
    watch.end();
}

#[test]
fn a_rank_without_a_communicator_of_the_whole_job_has_its_launchers_number() {
    for (rank, world) in [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")] {
        let site = Site::new();
        let mut command = site.collbench("watch --out out --");
        command.arg(&*JOB).args(["2", "1", "1", "steps=1"]).envs([(rank, "5"), (world, "8")]);
        assert!(command.status().unwrap().success() && site.path("out/rank-5.jsonl").is_file());
        assert_eq!(site.judge().1["ranks"], 8);
    }
}

#[test]
fn a_late_rank_is_named_while_the_job_runs() {
    let site = Site::new();
    let watch = site.watch("--out out", "4 0 4 steps=1 late=2 steps=40 until=go");
    watch.wait_to_say("collbench watch: Rank 2 is late, by 20.0 ms in a repeat of its calls.");
    let metrics = watch.metrics_with(r#"collbench_job_suspect{run="j",rank="2",kind="late"} 1"#);
    assert_eq!(value(&metrics, "rank_waiting_seconds_total", &[r#"rank="1""#]), 0.8);
    assert_eq!(value(&metrics, "rank_waiting_seconds_total", &[r#"rank="2""#]), 0.0);
    site.make("go");
    assert_eq!(watch.end().1.matches("is late").count(), 1);
    assert_eq!(suspects(&site.judge().1), json!([[2, "late"]]));
}

#[test]
fn a_hang_is_named_at_once_and_again_after_the_abort() {
    let cases = [
        ("skip=2", "stuck on rank 2.", json!([[2, "missing"]])),
        ("swap=1", "stuck on rank 1.", json!([[1, "mismatch"]])),
        ("chain=3", "stuck on rank 3.", json!([[3, "missing"]])),
        ("pipe=1", "stuck on rank 1.", json!([[1, "missing"]])),
        ("steps=2 die=0 steps=2 inside", "Its process has ended or is stopped", json!([[0, "missing"]])),
        ("inside", "stuck inside allreduce of 3 MiB bf16 (call 21 of group 0xa0), on ranks 0-3.", json!([])),
    ];
    let started = cases.map(|(fault, text, named)| {
        let site = Site::new();
        let watch = site.watch(
            "--out out --hang-after 2s",
            &format!("4 0 4 steps=10 until=seen {fault} until=go abort exit=6"),
        );
        (0..4).for_each(|rank| _ = watch.metrics_with(&ended(rank, 20)));
        site.make("seen");
        (site, watch, text, named)
    });
    for (site, watch, text, named) in started {
        watch.wait_to_say(text);
        site.make("go");
        let (status, said) = watch.end();
        assert!(
            !status.success() && said.matches("is stuck").count() == 1 && !said.contains("moving"),
            "{said}"
        );
        let (code, job) = site.judge();
        assert_eq!((code, suspects(&job)), (1, named), "{text}");
    }
}

#[test]
fn a_long_wait_that_ends_is_no_hang_afterwards() {
    let site = Site::new();
    let watch =
        site.watch("--out out --hang-after 1s", "4 0 4 steps=5 skip=0 until=back resume until=go exit=1");
    watch.wait_to_say("stuck on rank 0.");
    site.make("back");
    watch.wait_to_say("The job is moving again.");
    site.make("go");
    watch.end();
    assert_eq!(site.judge().0, 0);
}

#[test]
fn two_watchers_blame_no_rank_that_only_waits_and_their_records_name_the_one() {
    let site = Site::new();
    let [first, second] = [0, 2].map(|first| {
        site.watch("--out out --hang-after 1s", &format!("4 {first} 2 steps=5 chain=3 until=go"))
    });
    first.wait_to_say("none of this watcher's ranks shows on whom");
    second.wait_to_say("stuck on rank 3.");
    eventually("the files", || (suspects(&site.judge().1) == json!([[3, "missing"]])).then_some(()));
    site.make("go");
    assert!(!first.end().1.contains("stuck on"));
    second.end();
}

#[test]
fn input_output_signals_and_the_exit_code_pass_through() {
    let site = Site::new();
    let shell = |text: &str| {
        let mut command = site.collbench("watch -- sh -c");
        command.arg(text).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let mut echo = shell("cat; echo oops >&2; exit 42");
    echo.stdin.take().unwrap().write_all(b"\x1b\xff").unwrap();
    let output = echo.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(42), &b"\x1b\xff"[..]));
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(said.starts_with("oops\ncollbench watch: warning: no process made a communicator"), "{said}");

    assert_eq!(shell("kill -SEGV $$").wait().unwrap().signal(), Some(libc::SIGSEGV));
    let trapped = "trap 'exit 7' USR1; kill -USR1 $PPID; for at in $(seq 600); do sleep 0.1; done";
    assert_eq!(shell(trapped).wait().unwrap().code(), Some(7));
    assert_eq!(shell("kill $PPID; exec sleep 60").wait().unwrap().signal(), Some(libc::SIGTERM));
    assert_eq!(site.collbench("watch -- ./absent").output().unwrap().status.code(), Some(127));
    assert_eq!(site.0.path().read_dir().unwrap().count(), 0, "a private folder is left");
}

#[test]
fn the_job_outlives_a_killed_watcher() {
    let site = Site::new();
    let watch = site.watch("", "2 0 1 steps=3 until=go burst=30000 steps=100 abort mark=done");
    watch.metrics_with(&ended(0, 6));
    watch.signal(libc::SIGKILL);
    watch.end();
    site.make("go");
    site.wait_for("done");
}

#[test]
fn a_stalled_watcher_holds_up_nothing_and_counts_what_it_lost() {
    for ends_meanwhile in [false, true] {
        let site = Site::new();
        let wait = if ends_meanwhile { "" } else { "until=go" };
        let job = format!("2 0 1 steps=1 until=stopped burst=9000 steps=99 burst=50000 mark=done {wait}");
        let watch = site.watch("--out out --hang-after 1s", &job);
        watch.metrics_with(&ended(0, 2));
        watch.signal(libc::SIGSTOP);
        site.make("stopped");
        site.wait_for("done");
        let children = format!("/proc/{0}/task/{0}/children", watch.process.id());
        let child = std::fs::read_to_string(children).unwrap();
        let is_zombie =
            || std::fs::read_to_string(format!("/proc/{}/stat", child.trim())).unwrap().contains(") Z");
        eventually("the job's end", || (!ends_meanwhile || is_zombie()).then_some(()));
        watch.signal(libc::SIGCONT);
        let metrics = (!ends_meanwhile).then(|| watch.metrics_with(&ended(0, 59_200)));
        site.make("go");
        let (status, said) = watch.end();
        let lost =
            said.strip_prefix("collbench watch: warning: it fell behind the job, and lost ").expect(&said);
        let lost: f64 = lost.split(' ').next().unwrap().replace(',', "").parse().unwrap();
        assert!(status.success() && (30_000.0..59_300.0).contains(&lost), "{said}");
        if let Some(metrics) = metrics {
            let kinds = metrics.lines().filter(|line| line.starts_with("collbench_job_calls_total"));
            let heard: f64 = kinds.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap()).sum();
            assert_eq!((heard + lost, value(&metrics, "lost_calls_total", &[])), (59_300.0, lost));
        }
        assert!(
            site.judge().1["problems"][0]["message"].as_str().unwrap().ends_with("that the watcher lost")
        );
    }
}

#[test]
fn a_full_disk_a_taken_port_an_absent_collector_and_another_profiler_are_warnings() {
    let site = Site::new();
    std::fs::create_dir(site.path("out")).unwrap();
    std::os::unix::fs::symlink("/dev/full", site.path("out/rank-0.jsonl")).unwrap();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, collector) = (taken.local_addr().unwrap().port(), free_address());
    // The second task of a node takes the next port.
    let mut command =
        site.collbench(&format!("watch --out out --listen {} --otlp http://{collector} --", port - 1));
    command.arg(&*JOB).args(["2", "0", "2", "steps=3", "exit=5"]);
    let output = command.env("SLURM_LOCALID", "1").env("NCCL_PROFILER_PLUGIN", "inspector").output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    for part in ["No space left", &format!("--listen {port}"), &collector, "takes the place of inspector"] {
        assert!(said.contains(part), "{part} in {said}");
    }
    assert_eq!(output.status.code(), Some(5));
    assert!(site.path("out/rank-1.jsonl").is_file());
}

#[test]
fn the_series_of_a_rank_are_bounded() {
    let site = Site::new();
    let watch = site.watch("", "2 0 1 sizes=60 steps=1 until=go");
    let metrics = watch.metrics_with(&ended(0, 62));
    let count = |name: &str| metrics.matches(&format!("\ncollbench_job_{name}{{")).count();
    assert_eq!((count("last_call_begun"), count("calls_total")), (16, 32));
    // Of 62 communicators. It speaks for 32 of them, which have 93 kinds of call.
    assert_eq!(value(&metrics, "left_out", &[]), f64::from(62 - 16 + 93 - 32));
    site.make("go");
    watch.end();
}

/// A sweep of the stand-in NCCL in `run`, and rules for all-reduce and all-gather. The job follows only the first.
fn swept(site: &Site) -> f64 {
    let library = stand_in::stand_in_nccl(22703);
    let cells = "--ranks 4 --sizes 2M,4M --algorithms auto --channels auto --trace off";
    let mut sweep = site.collbench(&format!("sweep --engine nccl --nccl-lib {library} {cells} --out run"));
    let output = sweep.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    std::fs::create_dir(site.path("run/tuned")).unwrap();
    let rules =
        "allreduce,0,-1,tree,ll,0,1,8\nallreduce,0,-1,ring,simple,2,1,4\nallgather,0,-1,ring,ll,0,1,2\n";
    std::fs::write(site.path("run/tuned/nccl_tuner.conf"), rules).unwrap();
    let rows = collbench_run::Run::open(&site.path("run")).unwrap().rows;
    assert_eq!(rows.len(), 2);
    rows.iter().map(|row| row.timing.unwrap().median_us / 2.0).sum()
}

#[test]
fn calls_are_held_against_a_sweep_and_its_rules() {
    let site = Site::new();
    let at_3_mib_us = swept(&site);
    let watch = site.watch("--sweep run", "4 0 4 steps=10 until=go");
    let metrics = watch.metrics_with(&ended(0, 20));
    let benchmark_us = value(&metrics, "benchmark_seconds_total", &[]) * 1e6;
    assert!((benchmark_us / 10.0 / at_3_mib_us - 1.0).abs() < 1e-9, "{benchmark_us} {at_3_mib_us}");
    assert_eq!(value(&metrics, "compared_seconds_total", &[r#"rule="followed""#]), 0.001);
    assert_eq!(value(&metrics, "calls_total", &["0xb0", r#"rule="ignored""#]), 10.0);
    site.make("go");
    let said = watch.end().1;
    assert!(
        said.contains("not in effect: allgather of up to 2 MiB on 2 ranks ran as ring/simple/2"),
        "{said}"
    );
    assert!(said.contains(&format!("{:.2}  followed", 100.0 / at_3_mib_us)), "{said}");
}

#[test]
#[ignore = "needs VictoriaMetrics"]
fn real_victoria_metrics_hears_of_a_hang_over_otlp_alone() {
    let (site, server) = (Site::new(), Prometheus::receiving_otlp());
    let flags = format!("--hang-after 1s --otlp http://{}/opentelemetry/v1/metrics", server.address);
    let watch = site.watch(&flags, "4 0 4 steps=10 skip=2 until=go");
    assert_eq!(server.value(r#"collbench_job_suspect{run="j",rank="2",kind="missing"}"#), 1.0);
    assert_eq!(server.value(r#"collbench_job_calls_total{collective="alltoall"}"#), 10.0);
    assert_eq!(server.value(r#"collbench_job_stalled_call{rank="3"}"#), 21.0);
    site.make("go");
    assert!(!watch.end().1.contains("warning"));
}

#[test]
#[ignore = "needs Prometheus and Grafana's packages for Node.js"]
fn real_prometheus_names_ranks_across_watchers_and_fills_the_live_dashboard() {
    let site = Site::new();
    swept(&site);
    // No watcher has two ranks, so none can tell anything alone.
    let actions = "steps=20 until=scraped late=1 steps=500 chain=3 until=go";
    let watchers =
        [0, 1, 2, 3].map(|rank| site.watch("--hang-after 1s --sweep run", &format!("4 {rank} 1 {actions}")));
    let rules = concat!(env!("CARGO_MANIFEST_DIR"), "/dashboards/prometheus/live-alerts.yml");
    let prometheus = Prometheus::with_rules(&watchers.each_ref().map(|watch| &*watch.address), &[rules]);
    prometheus.value("count(collbench_job_last_call_ended == 40) == 4");
    site.make("scraped");
    prometheus.value(r#"ALERTS{alertname="CollbenchRankLate",rank="1",host!=""}"#);
    prometheus.value(r#"ALERTS{alertname="CollbenchRankMissing",alertstate="firing",rank="3",host!=""}"#);
    assert_eq!(prometheus.value(r#"count(ALERTS{alertname=~"CollbenchRank.*"})"#), 2.0);

    let mut check = script("node", "grafana_check.js");
    let output = check
        .args([&format!("http://{}", prometheus.address), "dashboards/json/live.json"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let shown: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(shown["collbench-live/Ranks"]["Value"], json!([4]));
    assert_eq!(shown["collbench-live/At fault"]["rank"], json!(["1", "3"]));
    let mut promtool =
        Command::new("promtool").args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
    promtool
        .stdin
        .take()
        .unwrap()
        .write_all(get(&watchers[0].address, "/metrics").unwrap().as_bytes())
        .unwrap();
    assert!(promtool.wait().unwrap().success());
    site.make("go");
    assert!(watchers.into_iter().all(|watch| !watch.end().1.contains("stuck on")));
}
