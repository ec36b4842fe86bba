//! The plan as `run.json` keeps it.

use collbench_run::{Grid, InputFiles, PlanFlags, StoredPlan};

use super::Plan;

impl Plan {
    pub fn stored(&self, input_files: InputFiles) -> StoredPlan {
        let (request, method) = (&self.request, &self.request.method);
        let spell = |time| Some(humantime::format_duration(time).to_string());
        let files = request.files.iter();
        StoredPlan {
            grid: Grid {
                algorithm: self.algorithms().collect(),
                placement: self.placements(),
                root: self.roots().into_iter().map(Some).collect(),
                split: if request.is_split() { request.grid.split.clone() } else { Vec::new() },
                ..request.grid.clone()
            },
            flags: PlanFlags {
                backend: Some(self.backend),
                ranks: Some(self.ranks),
                nodes: Some(self.nodes),
                virtual_nodes: Some(request.machine.virtual_nodes),
                transport: request.machine.transport,
                rounds: self.rounds.iter().filter_map(|subcomms| Some(subcomms[0].location.round? + 1)).max(),
                workload: (!request.job_calls.is_empty()).then(|| request.job_calls_checksum()),
                tune: request.tune.then_some(true),
                zero_copy: Some(method.zero_copy),
                unalign: Some(method.unalign),
                rotate: Some(method.rotates),
                batch: method.batch_length,
                cell_time: spell(method.cell_time),
                timeout: spell(method.timeout),
                trace: Some(method.trace),
                shuffle: method.shuffle,
                overlap: self.gemm(),
                plant_fault: request.planted.fault.map(|fault| fault.to_string()),
                planted_slowdown: request.planted.slowdown.describe(),
            },
            alltoallv: Some(method.matrix.clone()),
            env: request
                .grid
                .env
                .iter()
                .filter(|_| !request.variables.is_empty() && !request.tune)
                .map(ToString::to_string)
                .collect(),
            nccl_lib: request.nccl_libraries.iter().map(|it| it.path.to_string_lossy().into()).collect(),
            msccl: files
                .clone()
                .map(|file| (file.name().into(), format!("{:08x}", file.checksum())))
                .collect(),
            msccl_paths: files.map(|file| file.path().to_string_lossy().into()).collect(),
            input_files,
        }
    }
}
