//! `--engine auto`: the native engine, and NCCL too where it can run.

use collbench_comm::job::Job;
use collbench_core::collective::limits::MAX_NATIVE_RANKS;
use collbench_core::collective::{Algorithm, AlgorithmId, Backend};
use collbench_core::{Error, Result, settings};
use collbench_run::{Engine, TraceMode};

use super::AlgorithmSet;
use super::layout::Layout;
use super::rdma;
use super::request::Request;
use crate::engine::nccl::{Feature, Library};

/// A folder of its own leaves the NCCL that PyTorch uses as it is.
pub const NEWER_NCCL: &str = "To use a newer one, run `pip install --target DIR nvidia-nccl-cu13` (or -cu12), and add --nccl-lib DIR/nvidia/nccl";

/// What bears on the choice, apart from the request and the machine.
#[derive(Clone, Copy, Default)]
pub struct Intent {
    /// A search takes one engine.
    pub tunes: bool,
    /// Whether the sweep completes a run that has no NCCL cells.
    pub resumes_without_nccl: bool,
}

impl Request {
    /// Names the engines if the user has not, and gives a notice if that leaves one out on a GPU. Every process calls
    /// this, and all that have to choose do so alike.
    pub fn choose_engines(
        &mut self,
        processes: &Job,
        layout: &Layout,
        intent: Intent,
    ) -> Result<Option<String>> {
        let ranks_per_gpu = (layout.backend == Backend::Cuda).then_some(layout.colocation.ranks_per_gpu);
        let notice =
            self.choose_among(processes, layout.ranks.len(), ranks_per_gpu, intent, Library::find)?;
        if self.algorithm_set == Some(AlgorithmSet::All) && self.grid.engine.contains(&Engine::Nccl) {
            self.grid.algorithm.extend(Algorithm::NCCL_ONLY.map(AlgorithmId::BuiltIn));
        }
        Ok(notice)
    }

    /// `ranks_per_gpu` is `None` on the CPU.
    fn choose_among(
        &mut self,
        processes: &Job,
        ranks: usize,
        ranks_per_gpu: Option<u32>,
        intent: Intent,
        find: impl FnOnce() -> Result<Library>,
    ) -> Result<Option<String>> {
        let is_auto = self.grid.engine.is_empty();
        let own = ranks_per_gpu.filter(|_| is_auto).map(|ranks| self.usable_libraries(ranks, intent, find));
        let obstacle = first_obstacle(processes, processes.all_gather(&own)?);
        let too_many = (ranks > MAX_NATIVE_RANKS as usize)
            .then(|| format!("{ranks} ranks are over the limit of {MAX_NATIVE_RANKS} for the native engine"));
        if !is_auto {
            let refusal = too_many.filter(|_| self.grid.engine.contains(&Engine::Native));
            return refusal
                .map_or(Ok(None), |cause| Err(Error::Invalid(format!("{cause}. Give --engine nccl"))));
        }
        if let (Some(Ok(libraries)), None) = (own, &obstacle) {
            let is_alone = intent.tunes || too_many.is_some();
            self.grid.engine = if is_alone { vec![Engine::Nccl] } else { Engine::ALL.to_vec() };
            self.nccl_libraries = libraries;
            return Ok(too_many
                .filter(|_| !intent.tunes)
                .map(|cause| format!("only NCCL is measured: {cause}")));
        }
        if !self.nccl_libraries.is_empty() {
            let on_cpu = || "it needs --engine nccl, since auto takes NCCL only on a GPU".into();
            return Err(Error::invalid("--nccl-lib", obstacle.unwrap_or_else(on_cpu)));
        }
        if let Some(cause) = too_many {
            let obstacle = obstacle.unwrap_or("the ranks have no GPUs".into());
            return Err(Error::Invalid(format!("{cause}, and NCCL cannot run: {obstacle}")));
        }
        self.grid.engine = vec![Engine::Native];
        Ok(obstacle.map(|cause| format!("only the native engine is measured: {cause}")))
    }

    /// The libraries that this process would sweep. The error says why it would sweep none.
    fn usable_libraries(
        &self,
        ranks_per_gpu: u32,
        intent: Intent,
        find: impl FnOnce() -> Result<Library>,
    ) -> Result<Vec<Library>, String> {
        if let Some(flag) = self.native_flag().or_else(|| self.flag_for_native_in_auto(intent)) {
            return Err(format!("{flag} is not for NCCL"));
        }
        if intent.resumes_without_nccl {
            return Err("the run began without NCCL".into());
        }
        let libraries = match &self.nccl_libraries[..] {
            [] => vec![find().map_err(|error| error.to_string())?],
            given => given.to_vec(),
        };
        let obstacle = |library: &Library| match library.runs_on_host {
            true => Some(format!("{} does not run on a GPU", library.path.display())),
            false => library
                .version
                .first_lack([(ranks_per_gpu > 1, Feature::SHARED_GPU)])
                .map(|lack| format!("{lack}. {NEWER_NCCL}")),
        };
        let without_rdma = || Some(format!("--require rdma: {}", rdma::unmet_by(Engine::Nccl, self)?));
        libraries.iter().find_map(obstacle).or_else(without_rdma).map_or(Ok(libraries), Err)
    }

    /// A flag that was given and that NCCL cannot obey.
    pub(super) fn native_flag(&self) -> Option<&'static str> {
        first_given([
            ("--transport", self.machine.transport.is_some() && !rdma::implies_transport(self)),
            ("--slow-rank", self.planted.slowdown.rank.is_some()),
            ("--slow-link", self.planted.slowdown.link.is_some()),
            ("--trace timed", self.method.trace == TraceMode::Timed),
        ])
    }

    /// A flag that shows the sweep to be about the native engine, although NCCL may be named beside it.
    fn flag_for_native_in_auto(&self, intent: Intent) -> Option<&'static str> {
        let is_flag = |name| self.settings.get(name).is_some_and(|setting| setting.origin.starts_with("--"));
        let nccl_has = |algorithm: &AlgorithmId| algorithm.built_in().is_none_or(Algorithm::is_in_nccl);
        first_given([
            ("--tuner", is_flag(settings::TUNER_CONFIG_FILE)),
            ("--zero-copy off", !self.method.zero_copy),
            (
                "this list of --algorithms",
                !self.has_default_algorithms() && !self.grid.algorithm.iter().any(nccl_has),
            ),
            // Two engines would write the same file.
            ("the file of --dump-topology", !intent.tunes && is_flag(settings::TOPO_DUMP_FILE)),
            ("the file of --dump-graph", !intent.tunes && is_flag(settings::GRAPH_DUMP_FILE)),
        ])
    }
}

fn first_given(flags: impl IntoIterator<Item = (&'static str, bool)>) -> Option<&'static str> {
    flags.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
}

/// Why the job cannot sweep NCCL, from what each process that has to choose found.
fn first_obstacle(processes: &Job, found: Vec<Option<Result<Vec<Library>, String>>>) -> Option<String> {
    let versions = |libraries: Vec<Library>| {
        Vec::from_iter(libraries.iter().map(|library| library.version.to_string())).join(",")
    };
    let found = Vec::from_iter((0..).zip(found).filter_map(|(rank, own)| Some((rank, own?.map(versions)))));
    let (first, usual) = found.first()?;
    if found.iter().all(|(_, own)| own == usual) {
        return usual.clone().err();
    }
    let name = |rank: &u32| processes.name(*rank);
    let lack = found.iter().find_map(|(rank, own)| Some(format!("{}: {}", name(rank), own.as_ref().err()?)));
    lack.or_else(|| {
        let (odd, other) = found.iter().find(|(_, own)| own != usual)?;
        let (other, usual) = (other.as_ref().ok()?, usual.as_ref().ok()?);
        Some(format!("NCCL is {other} for {}, but {usual} for {}", name(odd), name(first)))
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::engine::nccl::Version;
    use crate::sweep::Plan;
    use crate::sweep::request::Requirement;
    use collbench_core::collective::{Algorithm, Transport};
    use collbench_core::threads::on_threads;
    use collbench_schedule::Slowdown;

    const SWEEP: Intent = Intent { tunes: false, resumes_without_nccl: false };
    const TUNE: Intent = Intent { tunes: true, ..SWEEP };
    const CANNOT_SHARE: &str =
        "NCCL 2.29.0 is too old for several ranks of a node on one GPU, which came in 2.30";

    fn library(minor: u32) -> Library {
        Library { path: "libnccl.so.2".into(), version: Version::new(2, minor, 0), runs_on_host: false }
    }

    /// The engines and the notice, or the error, on which processes with these libraries agree.
    fn chosen(
        request: &Request,
        ranks_per_gpu: Option<u32>,
        intent: Intent,
        found: &[Option<Library>],
    ) -> String {
        let jobs = Job::local(found.len() as u32, Duration::from_secs(60));
        let mut all = on_threads(jobs.iter().zip(found), |(job, found)| {
            let mut request = request.clone();
            let find = || found.clone().ok_or(Error::Unsupported("no library".into()));
            let notice = request.choose_among(
                job,
                request.machine.ranks.unwrap_or(8) as usize,
                ranks_per_gpu,
                intent,
                find,
            )?;
            assert_eq!(request.nccl_libraries.is_empty(), !request.grid.engine.contains(&Engine::Nccl));
            let engines = Vec::from_iter(request.grid.engine.iter().map(Engine::to_string)).join(",");
            Ok(notice
                .map_or(engines.clone(), |it| it.replace("only the native engine is measured", &engines)))
        });
        all.dedup();
        assert_eq!(all.len(), 1, "{all:?}");
        all.remove(0).unwrap_or_else(|error: Error| error.to_string())
    }

    #[test]
    fn nccl_is_taken_only_where_every_process_can_run_it() {
        let [old, new] = [29, 30].map(|minor| Some(library(minor)));
        let stand_in = Some(Library { runs_on_host: true, ..library(30) });
        let too_old = &*format!("native: {CANNOT_SHARE}. {NEWER_NCCL}");
        let resumed = Intent { resumes_without_nccl: true, ..SWEEP };
        for (ranks_per_gpu, intent, found, expected) in [
            (Some(1), SWEEP, vec![old.clone(); 2], "native,nccl"),
            (Some(4), SWEEP, vec![new.clone()], "native,nccl"),
            (Some(4), TUNE, vec![new.clone()], "nccl"),
            (Some(2), SWEEP, vec![old.clone()], too_old),
            (Some(2), TUNE, vec![old.clone()], too_old),
            (None, SWEEP, vec![stand_in.clone()], "native"),
            (None, TUNE, vec![new.clone()], "native"),
            (Some(1), SWEEP, vec![stand_in], "native: libnccl.so.2 does not run on a GPU"),
            (Some(1), SWEEP, vec![None; 2], "native: no library"),
            (Some(1), TUNE, vec![new.clone(), None], "native: process 0: no library"),
            (
                Some(1),
                SWEEP,
                vec![new.clone(), old],
                "native: NCCL is 2.29.0 for process 0, but 2.30.0 for process 0",
            ),
            (Some(1), resumed, vec![new], "native: the run began without NCCL"),
        ] {
            assert_eq!(chosen(&Request::default(), ranks_per_gpu, intent, &found), expected);
        }
    }

    #[test]
    fn an_nccl_that_was_asked_for_and_cannot_share_a_gpu_is_named_once_before_measuring() {
        let check = |engines: &[Engine], minor| {
            let mut request = changed(|it| it.machine.backend = Some(Backend::Cpu));
            let mut layout = Layout::agree(&Job::local(1, Duration::MAX)[0], &request).unwrap();
            (request.grid.engine, request.grid.bytes) = (engines.to_vec(), vec![1024]);
            request.nccl_libraries = vec![library(minor)];
            layout.colocation.ranks_per_gpu = 4;
            Plan::new(request, &layout).unwrap().check_nccl_versions()
        };
        let cause = format!("{CANNOT_SHARE}. {NEWER_NCCL}");
        assert_eq!(check(&[Engine::Nccl], 29), Err(Error::Unsupported(format!("no cell can run: {cause}"))));
        assert_eq!(check(Engine::ALL, 29), Ok(vec![format!("skipping 13 cells: {cause}")]));
        assert_eq!(check(&[Engine::Nccl], 30), Ok(vec![]));
    }

    fn changed(change: impl FnOnce(&mut Request)) -> Request {
        let mut request = Request::default();
        change(&mut request);
        request
    }

    #[test]
    fn a_job_too_large_for_the_native_engine_gets_nccl_or_the_reason_why_not() {
        let over = "1025 ranks are over the limit of 1024 for the native engine";
        for (ranks, engines, found, expected) in [
            (1024, &[][..], Some(library(30)), "native,nccl".into()),
            (1025, &[], Some(library(30)), format!("only NCCL is measured: {over}")),
            (1025, &[], None, format!("{over}, and NCCL cannot run: no library")),
            (1025, Engine::ALL, Some(library(30)), format!("{over}. Give --engine nccl")),
        ] {
            let mut request =
                changed(|it| (it.machine.ranks, it.grid.engine) = (Some(ranks), engines.to_vec()));
            assert_eq!(chosen(&request, Some(1), SWEEP, std::slice::from_ref(&found)), expected);
            let job = &Job::local(1, Duration::MAX)[0];
            if request
                .choose_among(job, ranks as usize, Some(1), SWEEP, || found.ok_or(Error::Failed("no".into())))
                .is_ok()
            {
                assert_eq!(request.grid.engine.contains(&Engine::Native), ranks == 1024);
            }
        }
    }

    #[test]
    fn a_flag_for_one_engine_gets_that_engine() {
        let (plain, found) = (Request::default, [Some(library(30))]);
        let with = |name, origin| changed(|it| it.settings.set(name, "file", origin));
        let only = |algorithm: Algorithm| changed(|it| it.grid.algorithm = vec![algorithm.into()]);
        for (request, flag) in [
            (changed(|it| it.machine.transport = Some(Transport::Tcp)), "--transport"),
            (
                changed(|it| it.planted.slowdown = Slowdown { rank: Some(1), ..Slowdown::default() }),
                "--slow-rank",
            ),
            (changed(|it| it.method.trace = TraceMode::Timed), "--trace timed"),
            (changed(|it| it.method.zero_copy = false), "--zero-copy off"),
            (with(settings::TUNER_CONFIG_FILE, "--tuner"), "--tuner"),
            (only(Algorithm::Direct), "this list of --algorithms"),
        ] {
            for intent in [SWEEP, TUNE] {
                assert_eq!(
                    chosen(&request, Some(1), intent, &found),
                    format!("native: {flag} is not for NCCL")
                );
            }
        }
        let named = Request { nccl_libraries: vec![library(29)], ..plain() };
        let over_sockets =
            changed(|it| (it.machine.requirements, it.machine.virtual_nodes) = (vec![Requirement::Rdma], 2));
        for (request, ranks_per_gpu, expected) in [
            (&with(settings::TUNER_CONFIG_FILE, "environment"), Some(1), "native,nccl"),
            (&only(Algorithm::Tree), Some(1), "native,nccl"),
            (&changed(|it| it.grid.engine = vec![Engine::Native]), Some(1), "native"),
            (&over_sockets, Some(1), "native: --require rdma: NCCL's virtual nodes use TCP"),
            (&named, Some(1), "native,nccl"),
            (&named, Some(2), &format!("--nccl-lib: {CANNOT_SHARE}. {NEWER_NCCL}")),
            (&named, None, "--nccl-lib: it needs --engine nccl, since auto takes NCCL only on a GPU"),
        ] {
            assert_eq!(chosen(request, ranks_per_gpu, SWEEP, &found), expected);
        }
    }
}
