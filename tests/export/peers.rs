//! Real servers on loopback, each of which ends with the value that stands for it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tempfile::TempDir;

/// A process that is killed when this is dropped.
pub struct Running(Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|cause| panic!("{command:?}: {cause}")))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

/// Tries until there is an answer. The deadline only keeps a broken test from hanging.
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(answer) = attempt() {
            return answer;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// The body of a successful GET.
pub fn get(address: &str, path: &str) -> Option<String> {
    let mut stream = TcpStream::connect(address).ok()?;
    write!(stream, "GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").ok()?;
    let reply = std::io::read_to_string(stream).ok()?;
    let (head, body) = reply.split_once("\r\n\r\n")?;
    head.starts_with("HTTP/1.0 200").then(|| body.to_owned())
}

/// A script in `tests/peers`.
pub fn script(interpreter: &str, name: &str) -> Command {
    let mut command = Command::new(interpreter);
    command.arg(format!("{}/tests/peers/{name}", env!("CARGO_MANIFEST_DIR")));
    command
}

pub struct Prometheus {
    pub address: String,
    _process: Running,
    _data: TempDir,
}

impl Prometheus {
    pub fn scraping(targets: &[&str]) -> Self {
        Self::with_rules(targets, &[])
    }

    pub fn with_rules(targets: &[&str], files: &[&str]) -> Self {
        let (address, data) = (free_address(), tempfile::tempdir().unwrap());
        let job =
            format!("{{job_name: test, honor_labels: true, static_configs: [{{targets: {targets:?}}}]}}");
        let config =
            format!("global: {{scrape_interval: 1s}}\nrule_files: {files:?}\nscrape_configs: [{job}]\n");
        std::fs::write(data.path().join("config.yml"), config).unwrap();
        let mut command = Command::new("prometheus");
        command.args(["--config.file=config.yml", "--storage.tsdb.path=data", "--log.level=error"]);
        command.arg(format!("--web.listen-address={address}")).current_dir(data.path());
        Self { address, _process: Running::start(&mut command), _data: data }
    }

    /// VictoriaMetrics, which takes metrics over OTLP and answers Prometheus's queries. Debian's Prometheus lacks OTLP.
    pub fn receiving_otlp() -> Self {
        let (address, data) = (free_address(), tempfile::tempdir().unwrap());
        let mut command = Command::new("victoria-metrics");
        command.args(["-loggerLevel=ERROR", "-search.latencyOffset=1ms", "-search.disableCache"]);
        command
            .arg(format!("-httpListenAddr={address}"))
            .arg("-storageDataPath=data")
            .current_dir(data.path());
        let process = Running::start(&mut command);
        eventually("VictoriaMetrics", || get(&address, "/-/ready"));
        Self { address, _process: process, _data: data }
    }

    /// The value of a query that gives one series, once it gives any.
    pub fn value(&self, query: &str) -> f64 {
        let path = format!("/api/v1/query?query={}", utf8_percent_encode(query, NON_ALPHANUMERIC));
        let series = eventually(query, || {
            let reply: Value = serde_json::from_str(&get(&self.address, &path)?).unwrap();
            reply["data"]["result"].as_array().filter(|series| !series.is_empty()).cloned()
        });
        assert_eq!(series.len(), 1, "{query}: {series:?}");
        series[0]["value"][1].as_str().unwrap().parse().unwrap()
    }
}

pub struct Pushgateway {
    pub address: String,
    _process: Running,
}

impl Pushgateway {
    pub fn start() -> Self {
        let address = free_address();
        let mut command = Command::new("prometheus-pushgateway");
        command.args([
            "--persistence.file=",
            "--log.level=error",
            &format!("--web.listen-address={address}"),
        ]);
        let process = Running::start(&mut command);
        eventually("the Pushgateway", || get(&address, "/-/ready"));
        Self { address, _process: process }
    }
}

/// The reference OTLP decoder.
pub struct Decoder {
    pub address: String,
    process: Running,
    output: BufReader<ChildStdout>,
}

impl Decoder {
    pub fn start(arguments: &[&str]) -> Self {
        let mut command = script("python3", "otlp_receiver.py");
        let mut process =
            Running::start(command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()));
        let (mut output, mut port) = (BufReader::new(process.0.stdout.take().unwrap()), String::new());
        assert!(output.read_line(&mut port).unwrap() > 0, "the decoder did not start");
        Self { address: format!("127.0.0.1:{}", port.trim()), process, output }
    }

    /// Stops it, and returns its account of what arrived.
    pub fn received(mut self) -> Value {
        drop(self.process.0.stdin.take());
        let mut summary = String::new();
        self.output.read_to_string(&mut summary).unwrap();
        serde_json::from_str(&summary).unwrap()
    }
}
