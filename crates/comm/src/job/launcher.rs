//! What a launcher's variables say: which process this is, of how many, and how to find process 0.

use collbench_core::collective::limits::MAX_RANKS;
use collbench_core::{Error, Result};

use super::hostlist;
use super::store::KeyStore;

/// Reads one environment variable.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Debug, PartialEq)]
pub struct LauncherInfo {
    pub launcher: &'static str,
    pub process: u32,
    pub processes: u32,
    /// What the launcher calls the job. It is no secret, but it keeps jobs apart.
    pub identity: String,
    pub is_on_one_host: bool,
    /// The best way to meet, since it gives a secret too.
    pub store: Option<KeyStore>,
    /// The way to meet without a store.
    pub rendezvous: Option<Rendezvous>,
}

#[derive(Debug, PartialEq)]
pub enum Rendezvous {
    /// `HOST:PORT`
    Address(String),
    /// Process 0's host, with a port that follows from the job's identity.
    Host(String),
}

impl LauncherInfo {
    /// The innermost launcher of this process. An outer one's variables are inherited, and wrong for it.
    pub fn detect(variable: Variables) -> Result<Option<Self>> {
        for detect in [torchrun, open_mpi, pmi, mvapich, srun] {
            if let Some(launch) = detect(variable)? {
                return Ok(Some(launch));
            }
        }
        refuse_uncounted(variable).map(|()| None)
    }

    pub fn by_hand(process: u32, processes: u32) -> Self {
        let (identity, store, rendezvous) = Default::default();
        Self { launcher: "hand", process, processes, identity, is_on_one_host: false, store, rendezvous }
    }

    /// `names` are the variables of the number, the count, and the count on this host.
    fn counted(launcher: &'static str, variable: Variables, names: [&str; 3]) -> Result<Option<Self>> {
        let number = |name: &str| {
            let text = variable(name)
                .ok_or_else(|| Error::invalid(name, format!("it is not set, though {} is", names[1])))?;
            text.trim()
                .parse()
                .map_err(|_| Error::invalid(name, format!("{text:.60?} is not a whole number")))
        };
        if variable(names[1]).is_none() {
            return Ok(None);
        }
        let processes = number(names[1])?;
        let process = if processes == 1 { 0 } else { number(names[0])? };
        check_numbers(process, processes, names[0], names[1])?;
        let is_on_one_host = number(names[2]) == Ok(processes);
        Ok(Some(Self { launcher, is_on_one_host, ..Self::by_hand(process, processes) }))
    }
}

pub fn check_numbers(process: u32, processes: u32, process_name: &str, count_name: &str) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&processes) {
        return Err(Error::invalid(
            count_name,
            format!("{processes} is outside the limits of 1 to {MAX_RANKS}"),
        ));
    }
    if process >= processes {
        return Err(Error::invalid(process_name, format!("{process} is outside 0 to {}", processes - 1)));
    }
    Ok(())
}

fn torchrun(variable: Variables) -> Result<Option<LauncherInfo>> {
    let launch = LauncherInfo::counted("torchrun", variable, ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"])?;
    // Images and shells set WORLD_SIZE=1 as a default, which must not hide a real launcher.
    let is_real = |launch: &LauncherInfo| launch.processes > 1 || variable("TORCHELASTIC_RUN_ID").is_some();
    let Some(mut launch) = launch.filter(is_real) else { return Ok(None) };
    launch.identity = identity(variable, &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"]);
    let address =
        variable("MASTER_ADDR").zip(variable("MASTER_PORT")).map(|(host, port)| with_port(&host, port));
    if variable("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|text| text.eq_ignore_ascii_case("true")) {
        launch.store = address.map(|address| KeyStore::Torch { address });
    } else {
        launch.rendezvous = address.map(Rendezvous::Address);
    }
    Ok(Some(launch))
}

fn open_mpi(variable: Variables) -> Result<Option<LauncherInfo>> {
    let names = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"];
    let Some(mut launch) = LauncherInfo::counted("Open MPI", variable, names)? else { return Ok(None) };
    launch.identity = identity(variable, &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"]);
    launch.store = Some(KeyStore::Pmix);
    launch.rendezvous = first_host(&launch, variable, "SLURM_JOB_NODELIST")?;
    Ok(Some(launch))
}

fn pmi(variable: Variables) -> Result<Option<LauncherInfo>> {
    // srun sets these too, and says more.
    if is_slurm_step(variable) && variable("MPI_LOCALRANKID").is_none() {
        return Ok(None);
    }
    let launch = LauncherInfo::counted("MPICH", variable, ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"])?;
    Ok(launch.map(|launch| LauncherInfo { store: pmi_store(variable), ..launch }))
}

/// `mpirun_rsh`, whose way of meeting is its own.
fn mvapich(variable: Variables) -> Result<Option<LauncherInfo>> {
    let names = ["MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"];
    LauncherInfo::counted("MVAPICH", variable, names)
}

fn srun(variable: Variables) -> Result<Option<LauncherInfo>> {
    let is_set = |name| variable(name).is_some();
    // A wrapper may pass on only the job's variables. The shell of a batch script or of salloc is always task 0.
    let is_task = variable("SLURM_PROCID").is_some_and(|number| number.trim() != "0")
        || variable("SLURM_STEP_ID").and_then(|id| id.parse::<i32>().ok()).is_some_and(|id| id >= 0);
    let count = match is_slurm_step(variable) && is_set("SLURM_STEP_NUM_TASKS") {
        true => "SLURM_STEP_NUM_TASKS",
        false if is_task => "SLURM_NTASKS",
        false => return Ok(None),
    };
    let names = ["SLURM_PROCID", count, "SLURM_STEP_TASKS_PER_NODE"];
    let Some(mut launch) = LauncherInfo::counted("srun", variable, names)? else { return Ok(None) };
    launch.identity = identity(variable, &["SLURM_JOB_UID", "SLURM_JOB_ID", "SLURM_STEP_ID"]);
    launch.store = pmi_store(variable).or(variable("PMIX_RANK").map(|_| KeyStore::Pmix));
    launch.rendezvous = first_host(&launch, variable, "SLURM_STEP_NODELIST")?;
    Ok(Some(launch))
}

/// Some launchers give a process its number, and no count. Each of theirs would otherwise measure alone.
fn refuse_uncounted(variable: Variables) -> Result<()> {
    let number =
        |name| Some((name, variable(name)?.trim().parse::<u32>().ok().filter(|&number| number > 0)?));
    let Some((name, number)) = ["PMIX_RANK", "PMI_RANK", "PALS_RANKID"].into_iter().find_map(number) else {
        return Ok(());
    };
    let remedy = "Give --rank, --world and --rendezvous, or --world 1 to run alone";
    Err(Error::invalid(
        name,
        format!("this is process {number} of a job, but nothing says of how many. {remedy}"),
    ))
}

/// A batch script has most of a step's variables, though it is one process.
fn is_slurm_step(variable: Variables) -> bool {
    variable("SLURM_STEP_ID").is_some()
}

fn pmi_store(variable: Variables) -> Option<KeyStore> {
    Some(KeyStore::Pmi { descriptor: variable("PMI_FD")?.parse().ok()? })
}

fn first_host(launch: &LauncherInfo, variable: Variables, list: &str) -> Result<Option<Rendezvous>> {
    if launch.is_on_one_host {
        return Ok(Some(Rendezvous::Host("127.0.0.1".into())));
    }
    let first = |text: String| {
        hostlist::first(&text)
            .ok_or_else(|| Error::invalid(list, format!("{text:.60?} is not a list of hosts")))
    };
    Ok(variable(list).map(first).transpose()?.map(Rendezvous::Host))
}

fn identity(variable: Variables, names: &[&str]) -> String {
    Vec::from_iter(names.iter().map(|name| variable(name).unwrap_or_default())).join("/")
}

pub fn with_port(host: &str, port: impl std::fmt::Display) -> String {
    let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
    if is_bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 \
                        SLURM_STEP_TASKS_PER_NODE=3,1 SLURM_STEP_NODELIST=gpu[08-09]";

    fn detect(environment: &str) -> Result<Option<LauncherInfo>> {
        let pairs = || environment.split_whitespace().filter_map(|pair| pair.split_once('='));
        LauncherInfo::detect(&|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }

    fn summary(environment: &str) -> (&'static str, u32, u32) {
        let launch = detect(environment).unwrap().unwrap();
        (launch.launcher, launch.process, launch.processes)
    }

    #[test]
    fn the_innermost_launcher_wins() {
        assert_eq!(summary(STEP), ("srun", 1, 4));
        assert_eq!(summary(&format!("{STEP} RANK=5 WORLD_SIZE=8")), ("torchrun", 5, 8));
        assert_eq!(
            summary(&format!("{STEP} OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3")),
            ("Open MPI", 2, 3)
        );
        assert_eq!(summary(&format!("{STEP} PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=0")), ("MPICH", 2, 3));
        assert_eq!(summary(&format!("{STEP} PMI_RANK=1 PMI_SIZE=4")), ("srun", 1, 4));
        assert_eq!(summary(&format!("{STEP} RANK=0 WORLD_SIZE=1")), ("srun", 1, 4));
    }

    #[test]
    fn a_batch_script_is_one_process() {
        assert_eq!(detect("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4"), Ok(None));
        assert_eq!(detect("SLURM_STEP_ID=4294967290 SLURM_PROCID=0 SLURM_NTASKS=4"), Ok(None));
    }

    #[test]
    fn a_task_that_lacks_its_steps_count_does_not_run_alone() {
        assert_eq!(summary("SLURM_PROCID=1 SLURM_NTASKS=2"), ("srun", 1, 2));
        assert_eq!(summary("SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=2"), ("srun", 0, 2));
    }

    #[test]
    fn a_process_of_another_launcher_does_not_run_alone() {
        assert_eq!(summary("MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2"), ("MVAPICH", 0, 2));
        for environment in ["PMIX_RANK=1", "PMI_RANK=1", "PALS_RANKID=1"] {
            assert!(detect(environment).unwrap_err().to_string().contains("this is process 1 of a job"));
        }
        assert_eq!(detect("PMIX_RANK=0"), Ok(None));
    }

    #[test]
    fn each_launcher_says_where_to_meet() {
        let ways =
            |environment: &str| detect(environment).unwrap().map(|it| (it.store, it.rendezvous)).unwrap();
        let first_node = || Some(Rendezvous::Host("gpu08".into()));
        assert_eq!(ways(STEP), (None, first_node()));
        assert_eq!(ways(&format!("{STEP} PMIX_RANK=1")), (Some(KeyStore::Pmix), first_node()));
        assert_eq!(ways(&format!("{STEP} PMI_FD=9")), (Some(KeyStore::Pmi { descriptor: 9 }), first_node()));
        let torch = "RANK=0 WORLD_SIZE=2 MASTER_ADDR=::1 MASTER_PORT=29500";
        assert_eq!(ways(torch), (None, Some(Rendezvous::Address("[::1]:29500".into()))));
        let store = KeyStore::Torch { address: "[::1]:29500".into() };
        assert_eq!(ways(&format!("{torch} TORCHELASTIC_USE_AGENT_STORE=True")), (Some(store), None));
    }

    #[test]
    fn senseless_numbers_are_refused_by_name() {
        let refusal = |environment| detect(environment).unwrap_err().to_string();
        assert_eq!(refusal("RANK=2 WORLD_SIZE=2"), "RANK: 2 is outside 0 to 1");
        assert_eq!(refusal("WORLD_SIZE=2"), "RANK: it is not set, though WORLD_SIZE is");
        assert_eq!(refusal("RANK=0 WORLD_SIZE=two"), "WORLD_SIZE: \"two\" is not a whole number");
        assert_eq!(
            refusal("PMI_RANK=0 PMI_SIZE=16385"),
            "PMI_SIZE: 16385 is outside the limits of 1 to 16384"
        );
    }
}
