//! The written files, read as their users read them.

use std::ffi::{c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use tempfile::TempDir;

use super::advise;
use super::choices::two_regimes;
use crate::analysis::tune::Recommendation;
use crate::analysis::tune::files::{self, Files};
use crate::collective::Collective;
use crate::run::Engine;
use crate::settings::tuner;

const ALL_REDUCE: c_int = 4;
/// Positions in NCCL's table of costs.
const TREE_LL: usize = 0;
const RING_SIMPLE: usize = 5;

type InitV3 = unsafe extern "C" fn(usize, usize, *mut c_void, *mut *mut c_void) -> c_int;
type InitV5 =
    unsafe extern "C" fn(*mut *mut c_void, u64, usize, usize, *mut c_void, *mut c_void, *mut c_void) -> c_int;
type ChooseV3 =
    unsafe extern "C" fn(*mut c_void, c_int, usize, c_int, *mut f32, c_int, c_int, *mut c_int) -> c_int;
type ChooseV4 = unsafe extern "C" fn(
    *mut c_void,
    c_int,
    usize,
    c_int,
    *mut f32,
    c_int,
    c_int,
    c_int,
    *mut c_int,
) -> c_int;

#[repr(C)]
struct Tuner<Init, Choose> {
    name: *const c_char,
    init: Init,
    choose: Choose,
}

/// Calls each version of the plugin as NCCL would, and gives the entry made cheapest and the channels.
fn ask(
    dir: &Path,
    (ranks, nodes): (usize, usize),
    collective: c_int,
    bytes: usize,
    ruled_out: &[usize],
) -> Option<(usize, c_int)> {
    let answer = |version: u32| {
        let (mut context, mut channels, mut costs) = (null_mut(), 0, [9.0f32; 21]);
        ruled_out.iter().for_each(|&entry| costs[entry] = -1.0);
        let (name, table) = (format!("ncclTunerPlugin_v{version}"), costs.as_mut_ptr());
        // SAFETY: The library is our own plugin, the types are those of NCCL's headers, and the table is 7 by 3.
        let result = unsafe {
            let library = libloading::Library::new(dir.join(files::PLUGIN_FILE)).unwrap();
            let symbol = *library.get::<*const c_void>(name.as_bytes()).unwrap();
            let (v3, v5) =
                (&*symbol.cast::<Tuner<InitV3, ChooseV3>>(), &*symbol.cast::<Tuner<InitV5, ChooseV4>>());
            assert_eq!(std::ffi::CStr::from_ptr(v3.name), c"collbench");
            let started = match version {
                5 => (v5.init)(&mut context, 7, ranks, nodes, null_mut(), null_mut(), null_mut()),
                _ => (v3.init)(ranks, nodes, null_mut(), &mut context),
            };
            started
                | match version {
                    3 => (v3.choose)(context, collective, bytes, 1, table, 7, 3, &mut channels),
                    _ => (v5.choose)(context, collective, bytes, 1, table, 7, 3, 0, &mut channels),
                }
        };
        let cheapest = costs.iter().position(|&cost| cost == 0.0);
        assert!(result == 0 && ruled_out.iter().all(|&entry| costs[entry] == -1.0));
        assert_eq!(cheapest.is_some(), channels != 0);
        cheapest.map(|entry| (entry, channels))
    };
    assert_eq!([answer(3), answer(4)], [answer(5); 2]);
    answer(5)
}

fn written(advice: &Recommendation) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    Files::of(advice).unwrap().write(dir.path()).unwrap();
    dir
}

fn text(dir: &TempDir, name: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(dir.path().join(name)).unwrap()).into()
}

/// The rows that NVIDIA's example plugin sees.
fn example_rows(dir: &TempDir) -> Vec<Vec<String>> {
    let text = text(dir, files::RULES_FILE);
    assert!(text.lines().all(|line| line.len() < 255));
    text.lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.split(',').map(String::from).collect())
        .collect()
}

#[test]
fn the_plugin_applies_the_rules_and_leaves_the_rest_to_nccl() {
    let dir = written(&advise(&two_regimes()));
    let on_16_ranks = |bytes| ask(dir.path(), (16, 2), ALL_REDUCE, bytes, &[]);
    assert_eq!([0, 3 << 19].map(on_16_ranks), [Some((TREE_LL, 8)); 2]);
    assert_eq!([(3 << 19) + 1, 1 << 30].map(on_16_ranks), [Some((RING_SIMPLE, 8)); 2]);
    assert_eq!(on_16_ranks((1 << 30) + 1), None);
    for (shape, collective, ruled_out) in
        [((8, 2), 4, 1), ((16, 4), 4, 1), ((16, 2), 2, 1), ((16, 2), 4, TREE_LL)]
    {
        assert_eq!(ask(dir.path(), shape, collective, 1024, &[ruled_out]), None);
    }
}

#[test]
fn the_example_plugin_finds_a_row_for_every_call_and_the_native_engine_only_the_rules() {
    let dir = written(&advise(&two_regimes()));
    let rows = example_rows(&dir);
    assert_eq!(rows[0].join(","), "allreduce,0,1572864,tree,ll,8,2,16,-1,-1");
    assert!(rows[2..].iter().all(|row| row[5] == "0"));
    for collective in ["broadcast", "reduce", "allgather", "reducescatter", "allreduce"] {
        let everything = format!("{collective},0,{},ring,simple,0,-1,-1,-1,-1", u64::MAX);
        assert!(rows.iter().any(|row| row.join(",") == everything));
    }
    let native = tuner::read(&dir.path().join(files::RULES_FILE)).unwrap();
    assert_eq!((native.rules.len(), native.warnings.len()), (2, 0));
    assert!(text(&dir, files::CONF_FILE).ends_with("\nNCCL_MIN_NCHANNELS=8\nNCCL_MAX_NCHANNELS=8\n"));
}

#[test]
fn nccls_files_hold_only_what_it_can_run_and_say_where_the_advice_comes_from() {
    let mut rows = [two_regimes(), two_regimes()].concat();
    for (position, row) in rows.iter_mut().enumerate() {
        row.cell.engine = Engine::Native;
        row.cell.collective = if position < 903 { Collective::AllReduce } else { Collective::AllToAll };
        row.used.algorithm = row.used.algorithm.take().map(|used| used.replace("tree", "direct"));
    }
    let dir = written(&advise(&rows));
    assert!(example_rows(&dir).iter().all(|row| row[0] != "alltoall" && row[3] != "direct"));
    assert_eq!(
        [1024, 1 << 30].map(|bytes| ask(dir.path(), (16, 2), ALL_REDUCE, bytes, &[])),
        [None, Some((RING_SIMPLE, 8))]
    );
    assert_eq!(tuner::read(&dir.path().join(files::RULES_FILE)).unwrap().rules.len(), 4);
    for name in [files::CONF_FILE, files::RULES_FILE, files::PLUGIN_FILE, files::ADVICE_FILE] {
        assert!(text(&dir, name).contains("Not measured for NCCL on a cluster"), "{name}");
    }
}

#[test]
fn only_its_own_files_are_replaced() {
    let advice = advise(&two_regimes());
    let dir = written(&advice);
    Files::of(&advice).unwrap().write(dir.path()).unwrap();
    std::fs::write(dir.path().join(files::CONF_FILE), "NCCL_IB_HCA=mlx5\n").unwrap();
    let refusal = Files::of(&advice).unwrap().write(dir.path()).unwrap_err().to_string();
    assert!(refusal.contains("nccl.conf: `tune` did not write this file"), "{refusal}");
    assert_eq!(text(&dir, files::CONF_FILE), "NCCL_IB_HCA=mlx5\n");
}

#[test]
fn stored_advice_is_read_back_unless_its_format_is_newer() {
    let advice = advise(&two_regimes());
    let dir = written(&advice);
    let path = dir.path().join(files::ADVICE_FILE);
    assert_eq!(super::settings(&files::read(&path).unwrap()), super::settings(&advice));
    std::fs::write(&path, r#"{"format": 2}"#).unwrap();
    assert!(files::read(&path).unwrap_err().to_string().contains("its format is 2"));
}
