//! The written files, read as their users read them.

use std::ffi::{c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use collbench_core::collective::Collective;
use collbench_files::read_rules;
use collbench_run::Engine;
use tempfile::TempDir;

use super::choices::{changed, two_regimes};
use super::machine::scale;
use super::{advise, advise_with};
use crate::tune::files::{self, Files};
use crate::tune::{Options, Recommendation, SiteFile};

const ALL_REDUCE: c_int = 4;
/// Positions in NCCL's table of costs.
const TREE_LL: usize = 0;
const TREE_SIMPLE: usize = 2;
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
    shape: (usize, usize),
    collective: c_int,
    bytes: usize,
    ruled_out: &[usize],
) -> Option<(usize, c_int)> {
    let costs = std::array::from_fn(|entry| if ruled_out.contains(&entry) { -1.0 } else { 9.0 });
    ask_with(dir, shape, collective, bytes, costs)
}

fn ask_with(
    dir: &Path,
    (ranks, nodes): (usize, usize),
    collective: c_int,
    bytes: usize,
    given: [f32; 21],
) -> Option<(usize, c_int)> {
    let answer = |version: u32| {
        let (mut context, mut channels, mut costs) = (null_mut(), 0, given);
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
        assert!(
            result == 0
                && (0..21).all(|at| costs[at] == given[at] || Some(at) == cheapest && given[at] > 0.0)
        );
        assert_eq!(cheapest.is_some(), channels != 0);
        cheapest.map(|entry| (entry, channels))
    };
    assert_eq!([answer(3), answer(4)], [answer(5); 2]);
    answer(5)
}

/// Replaces the files in a folder, as the harness does.
fn save(advice: &Recommendation, site: &SiteFile, dir: &Path) -> collbench_core::Result<()> {
    let read = |name: &str| Some((name.into(), std::fs::read(dir.join(name)).ok()?));
    let old = Files(files::NAMES.into_iter().filter_map(read).collect());
    let new = Files::of(advice, site)?.replacing(&old, dir, |path| path == dir.join(files::CONF_FILE))?;
    old.0.keys().for_each(|name| std::fs::remove_file(dir.join(name)).unwrap());
    new.0.iter().for_each(|(name, contents)| std::fs::write(dir.join(name), contents).unwrap());
    Ok(())
}

fn written(advice: &Recommendation) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    save(advice, &SiteFile::default(), dir.path()).unwrap();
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
    let native = read_rules(&dir.path().join(files::RULES_FILE)).unwrap();
    assert_eq!((native.rules.len(), native.warnings.len()), (2, 0));
    assert!(text(&dir, files::CONF_FILE).ends_with("\nNCCL_MIN_NCHANNELS=8\nNCCL_MAX_NCHANNELS=8\n"));
}

#[test]
fn a_ring_rule_gives_way_to_nccls_guard_for_fp8() {
    // What NCCL 2.32.7 hands a tuner for 160 MiB on 10 ranks: the costs of three trees and three rings.
    let costs = |ring_factor: f32| {
        let known =
            [10068.0, 3446.0, 3017.0, 4401.0 * ring_factor, 2438.0 * ring_factor, 2299.0 * ring_factor];
        std::array::from_fn(|entry| known.get(entry).copied().unwrap_or(-1.0))
    };
    let of = |ranks: u32, collective| {
        written(&advise(&changed(two_regimes(), |row| {
            (row.cell.ranks, row.cell.collective) = (ranks, collective)
        })))
    };
    let (dir, ring) = (of(10, Collective::AllReduce), Some((RING_SIMPLE, 8)));
    let on_10_ranks = |bytes, costs| ask_with(dir.path(), (10, 2), ALL_REDUCE, bytes, costs);
    assert_eq!([1.0, 8.0, 1024.0].map(|factor| on_10_ranks(160 << 20, costs(factor))), [ring, ring, None]);
    assert_eq!(on_10_ranks(1024, costs(1024.0)), Some((TREE_LL, 8)));
    // With only rings, NCCL takes one too.
    let mut only_rings = costs(1024.0);
    only_rings[..3].fill(-1.0);
    assert_eq!(on_10_ranks(160 << 20, only_rings), ring);
    assert_eq!(
        ask_with(of(8, Collective::AllReduce).path(), (8, 2), ALL_REDUCE, 160 << 20, costs(1024.0)),
        ring
    );
    assert_eq!(ask_with(of(10, Collective::AllGather).path(), (10, 2), 2, 160 << 20, costs(1024.0)), ring);
}

#[test]
fn rules_are_for_the_nodes_that_nccl_counts() {
    // Before NCCL 2.27, only forced rows have the count.
    let rows = changed(two_regimes(), |row| row.used.nccl_nodes = row.cell.protocol.map(|_| 1));
    let (advice, dir) = (advise(&rows), written(&advise(&rows)));
    assert_eq!(
        [1, 2].map(|nodes| ask(dir.path(), (16, nodes), ALL_REDUCE, 1024, &[])),
        [Some((TREE_LL, 8)), None]
    );
    assert_eq!(format!("{:.3}", advice.gain.rules.unwrap().speedup), "1.250");
}

#[test]
fn the_plugin_repeats_the_tuner_that_it_displaces() {
    // The site's tuner is right from 4 MiB, with a tree at first and from 64 MiB a ring.
    let sweep = |tuner: Option<&str>| {
        changed(two_regimes(), |row| {
            if row.cell.algorithm.is_auto() && row.cell.bytes >= 4 << 20 {
                scale(row, 0.7);
                row.used.algorithm = Some(if row.cell.bytes < 64 << 20 { "tree" } else { "ring" }.into());
                row.used.tuner = tuner.map(String::from);
            }
        })
    };
    let (plain, with_tuner) =
        (written(&advise(&sweep(None))), written(&advise(&sweep(Some("libnccl-net.so")))));
    let sizes = [1024, 8 << 20, 32 << 20, 64 << 20, 8 << 30];
    let answers =
        |dir: &TempDir| sizes.map(|bytes| ask(dir.path(), (16, 2), ALL_REDUCE, bytes, &[]).map(|it| it.0));
    assert_eq!(answers(&plain), [Some(TREE_LL), None, None, None, None]);
    assert_eq!(answers(&with_tuner), [TREE_LL, TREE_SIMPLE, TREE_SIMPLE, RING_SIMPLE, RING_SIMPLE].map(Some));
    for cheaper in [TREE_SIMPLE, RING_SIMPLE] {
        let costs = std::array::from_fn(|entry| {
            [9.0, 5.0, 1.0][usize::from(entry == cheaper) + 2 * usize::from(entry == 0)]
        });
        assert_eq!(ask_with(with_tuner.path(), (16, 2), ALL_REDUCE, 48 << 20, costs), Some((cheaper, 8)));
    }
}

fn native_advice() -> Recommendation {
    advise(&changed(two_regimes(), |row| {
        row.cell.engine = Engine::Native;
        row.used.algorithm =
            row.used.algorithm.take().map(|used| used.to_string().replace("tree", "direct").into());
    }))
}

#[test]
fn the_native_engines_rows_give_nccl_nothing() {
    let (advice, dir) = (native_advice(), written(&native_advice()));
    let mut names = Vec::from_iter(dir.path().read_dir().unwrap().map(|file| file.unwrap().file_name()));
    names.sort();
    assert_eq!(names, [files::RULES_FILE, files::ADVICE_FILE]);
    assert!(example_rows(&dir).is_empty());
    assert_eq!(read_rules(&dir.path().join(files::RULES_FILE)).unwrap().rules.len(), 2);
    assert_eq!(advice.headline(), "Give the native engine 8 channels, and apply 2 rules.");
    assert_eq!(advice.all_warnings(), [""; 0]);

    let for_nccl = written(&advise(&two_regimes()));
    let refusal = save(&advice, &SiteFile::default(), for_nccl.path()).unwrap_err();
    assert!(
        refusal.to_string().contains("it holds settings for NCCL")
            && for_nccl.path().join(files::PLUGIN_FILE).exists()
    );
}

#[test]
fn each_file_says_what_it_was_measured_on_and_that_it_is_not_confirmed() {
    let dir = written(&advise(&changed(two_regimes(), |row| row.shared_gpu = true)));
    for name in [files::CONF_FILE, files::RULES_FILE, files::PLUGIN_FILE] {
        let text = text(&dir, name);
        assert!(
            text.contains("Not measured for NCCL on a cluster") && text.contains("Not confirmed."),
            "{name}"
        );
    }
    assert!(text(&dir, files::ADVICE_FILE).contains("Not measured for NCCL on a cluster"));
}

#[test]
fn a_plugin_that_the_measured_hosts_could_not_load_is_not_written() {
    let mut advice = advise(&two_regimes());
    advice.basis.processor = Some("riscv64".into());
    assert!(!written(&advice).path().join(files::PLUGIN_FILE).exists());
}

#[test]
fn what_the_user_has_added_is_kept_or_else_nothing_is_written() {
    let on_4 = advise_with(&two_regimes(), &Options { max_channels: Some(4), ..Options::default() });
    let after_adding = |name: &str, lines: &str| {
        let dir = written(&advise(&two_regimes()));
        std::fs::write(dir.path().join(name), text(&dir, name) + lines).unwrap();
        let write = || save(&on_4, &SiteFile::default(), dir.path());
        let outcome = write().and_then(|()| write()).map_err(|error| error.to_string());
        (outcome, Vec::from_iter(text(&dir, files::CONF_FILE).lines().skip(3)).join("|"))
    };
    assert_eq!(
        after_adding(files::CONF_FILE, "# ours\r\nNCCL_IB_HCA=mlx5\r\nNCCL_MAX_P2P_NCHANNELS=8"),
        (
            Ok(()),
            "NCCL_MIN_NCHANNELS=4|NCCL_MAX_NCHANNELS=4|# ours|NCCL_IB_HCA=mlx5|NCCL_MAX_P2P_NCHANNELS=8"
                .into()
        )
    );
    for (name, line) in
        [(files::CONF_FILE, "NCCL_MAX_NCHANNELS=6"), (files::RULES_FILE, "reduce,0,9,ring,ll,1,1,8")]
    {
        let (outcome, conf) = after_adding(name, line);
        assert!(outcome.unwrap_err().contains(&format!("did not write its line `{line}`")));
        assert!(conf.starts_with("NCCL_MIN_NCHANNELS=8|"));
    }
}

#[test]
fn only_its_own_files_are_replaced() {
    let advice = advise(&two_regimes());
    let dir = written(&advice);
    save(&advice, &SiteFile::default(), dir.path()).unwrap();
    std::fs::write(dir.path().join(files::CONF_FILE), "NCCL_IB_HCA=mlx5\n").unwrap();
    let refusal = save(&advice, &SiteFile::default(), dir.path()).unwrap_err().to_string();
    assert!(refusal.contains("nccl.conf: `tune` did not write this file"), "{refusal}");
    assert_eq!(text(&dir, files::CONF_FILE), "NCCL_IB_HCA=mlx5\n");
}

#[test]
fn stored_advice_is_read_back_unless_its_format_is_newer() {
    let advice = advise(&two_regimes());
    let dir = written(&advice);
    let path = dir.path().join(files::ADVICE_FILE);
    let read = || files::parse_advice(&path, &text(&dir, files::ADVICE_FILE));
    assert_eq!(super::settings(&read().unwrap()), super::settings(&advice));
    std::fs::write(&path, r#"{"format": 2}"#).unwrap();
    assert!(read().unwrap_err().to_string().contains("its format is 2"));
}

#[test]
fn no_edit_is_undone_in_silence() {
    let advice = advise(&two_regimes());
    let after = |name: &str, edit: &dyn Fn(String) -> Vec<u8>, has_advice: bool| {
        let dir = written(&advice);
        let edited = edit(text(&dir, name));
        std::fs::write(dir.path().join(name), &edited).unwrap();
        if !has_advice {
            std::fs::remove_file(dir.path().join(files::ADVICE_FILE)).unwrap();
        }
        let outcome = save(&advice, &SiteFile::default(), dir.path());
        outcome.map(|()| text(&dir, name)).map_err(|error| {
            assert_eq!(std::fs::read(dir.path().join(name)).unwrap(), edited);
            error.to_string()
        })
    };
    for (name, old, new, has_advice, cause) in [
        (files::RULES_FILE, "\nallreduce", "\n# allreduce", true, "was taken out"),
        (files::RULES_FILE, "\n", "\n# hangs here\n", true, "`# hangs here`, which would be lost"),
        (files::RULES_FILE, "\n", "\nreduce,0,9,ring,ll,1,1,8\n", false, "without its tune.json"),
        (files::CONF_FILE, "NCCL_MIN", "#NCCL_MIN", true, "`NCCL_MIN_NCHANNELS=8` was taken out"),
        (files::CONF_FILE, "MAX_NCHANNELS=8", "MAX_NCHANNELS=6", false, "without its tune.json"),
    ] {
        let error = after(name, &|text| text.replacen(old, new, 1).into(), has_advice).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    let latin1 = |text: String| [text.as_bytes(), b"NCCL_TOPO_FILE=/caf\xe9\n"].concat();
    assert!(after(files::CONF_FILE, &latin1, true).unwrap_err().contains("not UTF-8"));
    let noted = after(files::CONF_FILE, &|text| text.replacen('\n', "\n# keep\n", 1).into(), true);
    assert_eq!(noted.unwrap(), text(&written(&advice), files::CONF_FILE) + "# keep\n");
}

#[test]
fn copied_settings_follow_the_file_that_they_came_from() {
    let (advice, dir) = (advise(&two_regimes()), tempfile::tempdir().unwrap());
    let conf = dir.path().join(files::CONF_FILE);
    let write = |path: &std::path::Path, lines: &str| {
        save(&advice, &SiteFile::new(&[], Some((path, lines))).unwrap(), dir.path()).unwrap();
        let all = text(&dir, files::CONF_FILE);
        Vec::from_iter(all.lines().filter(|line| line.starts_with("NCCL_IB"))).join(" ")
    };
    write("site.conf".as_ref(), "NCCL_IB_TC=106\nNCCL_IB_DISABLE=1\n");
    std::fs::write(&conf, text(&dir, files::CONF_FILE) + "NCCL_IB_HCA=ours\n").unwrap();
    assert_eq!(write("site.conf".as_ref(), "NCCL_IB_TC=160\n"), "NCCL_IB_TC=160 NCCL_IB_HCA=ours");
    // Once jobs are given this file, it is the only home of its settings.
    write(&conf, &text(&dir, files::CONF_FILE));
    assert_eq!(write("site.conf".as_ref(), ""), "NCCL_IB_TC=160 NCCL_IB_HCA=ours");
}

#[test]
fn nccls_rules_name_no_collective_that_a_tuner_never_sees() {
    let exchanges = changed(two_regimes(), |row| row.cell.collective = Collective::AllToAll);
    let rows = example_rows(&written(&advise(&[two_regimes(), exchanges].concat())));
    assert!(rows.iter().any(|row| row[0] == "allreduce" && row[3] == "tree"));
    assert!(rows.iter().all(|row| row[0] != "alltoall"));
}
