//! Searches NCCL's variables, before channels and rules are tuned under the winners.
//!
//! Each value is tried alone, and then the best of all variables together, which finds those that need each other. A
//! variable stays only if the others are slower without it. What is left must hold at every size, in fresh processes.

use collbench_core::Result;
use collbench_core::collective::distinct;
use collbench_run::{Env, Row};

use super::Phase;
use crate::tune::Options;
use crate::tune::env::{EnvChoice, EnvComparison, choose_env, unread_variables};

/// Environments that are measured side by side, besides the one that they are compared with. Each holds GPU memory.
const AT_ONCE: usize = 4;

/// A variable that may be tried, and whether it matters only between nodes. `docs/tuning-reference.md` has the reasons.
/// None changes what is computed, or turns off a flush or a check. A short budget tries the first ones.
const TABLE: [(&str, &[&str], bool); 14] = [
    ("NCCL_SOCKET_NTHREADS", &["1", "2", "4"], true),
    ("NCCL_NSOCKS_PERTHREAD", &["2", "4"], true),
    ("NCCL_IB_QPS_PER_CONNECTION", &["2", "4"], true),
    ("NCCL_IB_SPLIT_DATA_ON_QPS", &["1"], true),
    ("NCCL_NET_GDR_LEVEL", &["PHB"], true),
    ("OFI_NCCL_MIN_STRIPE_SIZE", &["32768", "524288"], true),
    ("OFI_NCCL_EAGER_MAX_SIZE", &["-1"], true),
    ("NCCL_CROSS_NIC", &["0"], true),
    ("NCCL_PXN_DISABLE", &["1"], true),
    ("NCCL_P2P_NET_CHUNKSIZE", &["524288"], true),
    ("NCCL_BUFFSIZE", &["8388608"], false),
    ("NCCL_P2P_NVL_CHUNKSIZE", &["1048576"], false),
    ("NCCL_NVLS_CHUNKSIZE", &["524288"], false),
    ("NCCL_NVLS_ENABLE", &["0"], false),
];

/// Names and their values, with the likeliest first.
pub type Variables = Vec<(String, Vec<String>)>;

/// Measures the engine's own choice under each environment at each size, in fresh processes. It gives no rows if the
/// phase is out of time.
pub type Measure<'a> = &'a mut dyn FnMut(Phase, &[Env], &[u64]) -> Result<Vec<Row>>;

/// Those of the table that could matter on so many nodes. What the site has set stays as it is.
pub fn usual_variables(is_set: impl Fn(&str) -> bool, nodes: u32) -> Variables {
    let open = TABLE.iter().filter(|&&(name, _, is_network)| !is_set(name) && (nodes > 1 || !is_network));
    open.map(|(name, values, _)| (name.to_string(), values.iter().map(ToString::to_string).collect()))
        .collect()
}

/// `sizes` rise.
pub fn search_variables(
    mut variables: Variables,
    sizes: &[u64],
    options: &Options,
    measure: Measure,
) -> Result<EnvChoice> {
    let job = options.workload.as_ref().filter(|_| options.only_job_calls);
    let (few_sizes, trial_sizes) = match (job, sizes) {
        _ if variables.is_empty() => return Ok(EnvChoice::default()),
        (Some(job), _) => (job.heaviest_of(sizes), job.heaviest_of(sizes)),
        (None, &[.., next, largest]) => {
            let middle = sizes.iter().copied().rfind(|&size| size <= largest / 8 && size > sizes[0]);
            (distinct([sizes[0], middle.unwrap_or(next), largest]), vec![largest])
        }
        // Away from a job's calls, a gain must show at two sizes.
        (None, _) => return Ok(EnvChoice::default()),
    };
    // This shows which transport NCCL really uses, since it reads only that one's variables.
    let all = Env(variables.iter().map(|(name, values)| (name.clone(), values[0].clone())).collect());
    let rows = measure(Phase::Screening, &[all], &trial_sizes)?;
    let unread = unread_variables(&rows);
    variables.retain(|(name, _)| !unread.contains(&name.as_str()));

    let mut screen = Screen { sizes: few_sizes, options, measure };
    let finalists = screen.finalists(&variables)?;
    if finalists.is_empty() {
        return Ok(EnvChoice::default());
    }
    let rows = (screen.measure)(Phase::Finalists, &[&[Env::default()], &finalists[..]].concat(), sizes)?;
    choose_env(&[Vec::from_iter(&rows)], options)
}

/// Compares environments at a few sizes.
struct Screen<'a, 'o> {
    sizes: Vec<u64>,
    options: &'o Options,
    measure: Measure<'a>,
}

impl<'o> Screen<'_, 'o> {
    /// The best single variables, and the best combination, if they gain.
    fn finalists(&mut self, variables: &Variables) -> Result<Vec<Env>> {
        let with_value = |at: usize| {
            variables
                .iter()
                .filter_map(move |(name, values)| Some(Env([(name.clone(), values.get(at)?.clone())].into())))
        };
        let singles =
            (0..variables.iter().map(|(_, values)| values.len()).max().unwrap_or(0)).flat_map(with_value);
        let mut singles = self.compare(singles.collect(), &Env::default())?;
        singles.retain(|(_, it)| it.obstacle.is_none() && !it.loses());
        singles.sort_by(|a, b| a.1.best_overall().total_cmp(&b.1.best_overall()));
        // Each variable's best value comes last, and so stays.
        let together = Env(singles.iter().rev().flat_map(|(env, _)| env.0.clone()).collect());
        let gaining = singles.into_iter().filter(|(_, it)| it.gains()).map(|(env, _)| env);
        let mut finalists = Vec::from_iter(gaining.take(AT_ONCE - 1));
        if together.0.len() > 1 {
            let (together, comparison) = self.compare(vec![together], &Env::default())?.remove(0);
            if comparison.obstacle.is_none() && comparison.gains() {
                let needed = self.needed_of(&together)?;
                finalists.extend(Some(needed).filter(|it| !it.is_baseline() && !finalists.contains(it)));
            }
        }
        Ok(finalists)
    }

    /// The variables without each of which the others are slower.
    fn needed_of(&mut self, all: &Env) -> Result<Env> {
        let without =
            |name: &String| Env(all.0.clone().into_iter().filter(|(other, _)| other != name).collect());
        let compared = self.compare(all.0.keys().map(without).collect(), all)?;
        let needed = all.0.clone().into_iter().zip(compared).filter(|(_, (_, rest))| rest.loses());
        let needed = Env(needed.map(|(variable, _)| variable).collect());
        // Of many variables, one may have stayed by its process's luck.
        if needed.0.len() > 1 && needed != *all { self.needed_of(&needed) } else { Ok(needed) }
    }

    fn compare(&mut self, envs: Vec<Env>, other: &Env) -> Result<Vec<(Env, EnvComparison<'o>)>> {
        let mut compared = Vec::new();
        for envs in envs.chunks(AT_ONCE) {
            let rows =
                (self.measure)(Phase::Screening, &[std::slice::from_ref(other), envs].concat(), &self.sizes)?;
            let under = |env: &Env| Vec::from_iter(rows.iter().filter(|row| row.cell.env == *env));
            let comparison =
                |env: &Env| (env.clone(), EnvComparison::of(&under(env), &under(other), self.options));
            compared.extend(envs.iter().map(comparison));
        }
        Ok(compared)
    }
}
