//! The report's file, and what a real browser shows of it.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Outcome, collbench, faults, log, tests_folder, two_logs};

/// Markup that a name might hold, with no space in it.
const PLANTED: &str = "</script><b/id=planted>&amp;{{data}}";

/// A folder with a traced sweep on two virtual nodes, in `run`.
fn swept() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let axes = "--collectives allreduce,broadcast --sizes 4K,64K --algorithms auto,ring,tree --protocols ll,simple --channels 1,2";
    let rest = format!("--backend cpu --virtual-nodes 2 --cell-time 1ms --label note={PLANTED} --out run");
    collbench(dir.path(), &format!("sweep {axes} {rest}")).expect(0);
    dir
}

fn data(page: &str) -> Value {
    let (_, rest) = page.split_once(r#"type="application/json">"#).unwrap();
    serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
}

/// What `tests/peers/report_check.js` saw, once it is known that no script failed and nothing was fetched.
fn work(task: &str, page: &Path) -> Value {
    let script = tests_folder().join("peers/report_check.js");
    let output = Command::new("node").arg(script).arg(task).arg(page).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let seen: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((&seen["faults"], &seen["planted_elements"]), (&json!([]), &json!(0)));
    seen
}

fn browse(page: &Path) -> Value {
    let seen = work("overview", page);
    assert_ne!(seen["backgrounds"][0], seen["backgrounds"][1]);
    seen
}

/// The page on some runs, which is left in `dir` as `report.html`.
fn page_of(dir: &Path, runs: &str) -> String {
    collbench(dir, &format!("report {runs}")).expect(0);
    fs::read_to_string(dir.join("report.html")).unwrap()
}

/// What `then` prints in a shell, after the page's first block has been pasted there.
fn paste(page: &str, dir: &Path, then: &str) -> String {
    let block = page.split_once("<pre>").unwrap().1.split_once("</pre>").unwrap().0;
    let block = block.replace("&#39;", "'").replace("&#34;", "\"");
    let script = format!("collbench() {{ \"$BINARY\" \"$@\" >&2; }}\n{block}\n{then}");
    let mut shell = Command::new("bash");
    shell.args(["-ec", &script]).env("BINARY", env!("CARGO_BIN_EXE_collbench")).current_dir(dir);
    Outcome::of(&mut shell).expect(0)
}

/// A folder with `grid.csv`, in which NCCL's defaults take 400 µs, and its ring 150 on 2 channels and 100 on 4.
fn grid() -> TempDir {
    let mut table = "engine,nccl_version,collective,algorithm,protocol,channels,ranks,bytes,time_us,time_low_us,time_high_us\n".to_owned();
    for bytes in [1024, 2048, 4096, 8192] {
        for (setting, us) in [("auto,auto,auto", 400), ("ring,ll,2", 150), ("ring,ll,4", 100)] {
            table += &format!("nccl,2.30.7,allreduce,{setting},8,{bytes},{us},{},{}\n", us - 1, us + 1);
        }
    }
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("grid.csv"), table).unwrap();
    dir
}

#[test]
fn a_sweep_leaves_a_report_that_starts_with_the_recommendation() {
    let dir = swept();
    let page = fs::read_to_string(dir.path().join("run/report.html")).unwrap();
    let headline = page.split_once(r#"class="headline">"#).unwrap().1.split_once('<').unwrap().0;
    assert!(collbench(dir.path(), "tune run").expect(0).contains(headline), "{headline}");
    assert!(page.find(headline) < page.find("Time and bandwidth"));
    assert!(page.contains("<title>run · collbench</title>") && page.contains("<h1>run</h1>"));
    assert!(page.contains("Ran on the CPU") && page.contains("<td>skipped</td>") && !page.contains("<b/id"));

    let rows = fs::read_to_string(dir.path().join("run/results.csv")).unwrap();
    let timed = rows.matches(",ok,").count();
    let data = data(&page);
    assert_eq!(
        (data["points"].as_array().unwrap().len(), data["phase_ns"].as_object().unwrap().len()),
        (timed, timed)
    );
    assert!((4..=8).contains(&data["timelines"].as_object().unwrap().len()));
}

#[test]
fn damage_costs_only_its_part_and_a_run_is_never_overwritten() {
    let dir = swept();
    let report = |arguments: &str| collbench(dir.path(), &format!("report run {arguments}"));
    let page = || fs::read_to_string(dir.path().join("report.html")).unwrap();
    report("--cell 3").expect(0);
    assert_eq!(page().matches(r#""is_named":true"#).count(), 1);
    for (arguments, cause) in [
        ("--out run/results.csv", "part of the run"),
        ("--cell 999", "--cell 999"),
        ("--out no/x.html", "no/x.html"),
    ] {
        let outcome = report(arguments);
        assert!(outcome.code == 2 && outcome.stderr.contains(cause), "{}", outcome.stderr);
    }
    fs::write(dir.path().join("run/events.bin"), "damaged").unwrap();
    fs::remove_file(dir.path().join("run/metrics.prom")).unwrap();
    let outcome = report("");
    assert!(outcome.code == 0 && outcome.stderr.contains("events.bin"), "{}", outcome.stderr);
    assert!(!page().contains("did not finish") && data(&page())["timelines"] == json!({}));
}

#[test]
fn headings_tell_a_search_a_split_and_a_killed_sweep_apart() {
    let dir = tempfile::tempdir().unwrap();
    let header = |flags: &str, out: &str| {
        let small = "--backend cpu --collectives allreduce --sizes 4K --cell-time 1ms";
        collbench(dir.path(), &format!("sweep {small} {flags} --out {out}"));
        let page = fs::read_to_string(dir.path().join(out).join("report.html")).unwrap();
        assert!(!page.contains("search stopped") && !page.contains("results are missing"), "{flags}");
        page.split_once("<header>").unwrap().1.split_once("</header>").unwrap().0.to_owned()
    };
    let search = header("--ranks 2 --tune", "search");
    assert!(search.contains("2 ranks on 1 node · a tuning search"), "{search}");
    assert!(!search.contains("planned") && !search.contains("did not finish"), "{search}");
    let split = header("--ranks 4 --virtual-nodes 4 --split pairs,node --algorithms auto", "split");
    assert!(split.contains("4 nodes, in groups of 1 rank on 1 node, 2 ranks on 2 nodes"), "{split}");
    assert!(split.contains("Some cells have one rank") && !split.contains("One rank:"), "{split}");
    let both = header("--ranks 4 --split none,div:2 --algorithms auto", "both");
    assert!(both.contains("4 ranks on 1 node · groups of 2 ranks on 1 node"), "{both}");
    fs::create_dir(dir.path().join("killed")).unwrap();
    for file in ["run.json", "results.csv"] {
        fs::copy(faults().join("interrupted-run").join(file), dir.path().join("killed").join(file)).unwrap();
    }
    let killed = page_of(dir.path(), "killed");
    assert!(killed.contains("4 of 10 planned cells") && killed.contains("The sweep did not finish"));
}

#[test]
fn every_later_run_has_a_comparison_or_the_reason_for_none() {
    let dir = two_logs();
    fs::write(dir.path().join("other.log"), log("2.30.7", |_| 50.0).replace("float", "int32")).unwrap();
    let page = page_of(dir.path(), "old.log new.log other.log");
    let (new, other) = page.split_once("From old.log to other.log").unwrap();
    assert!(new.contains("From old.log to new.log") && new.contains("+25.0%"));
    assert!(other.contains("No cell has a time in both runs.") && other.contains("no value in common for"));

    let versions =
        ["2.27.5", "2.28.9", "2.30.7"].map(|version| format!("nccl,{version},allreduce,2,1024,10\n"));
    let table = "engine,nccl_version,collective,ranks,bytes,time_us\n".to_owned() + &versions.concat();
    fs::write(dir.path().join("three.csv"), table).unwrap();
    assert!(page_of(dir.path(), "three.csv").contains("No comparison: "));
    assert!(!page_of(dir.path(), "old.log").contains(r#"class="differences""#));
}

/// A folder with the same swept variables in `env.csv`, and as the rows of a search in `run`.
fn variables() -> TempDir {
    let mut table =
        "engine,nccl_version,env,collective,ranks,bytes,time_us,time_low_us,time_high_us\n".to_owned();
    for (env, us) in [("NCCL_BUFFSIZE=1048576", 300), ("", 200), ("NCCL_SOCKET_NTHREADS=2", 100)] {
        for bytes in [1024, 2048, 4096, 8192] {
            table += &format!("nccl,2.30.7,{env},allreduce,8,{bytes},{us},{},{}\n", us - 1, us + 1);
        }
    }
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("env.csv"), table).unwrap();

    let search =
        "sweep --backend cpu --ranks 2 --tune --collectives allreduce --sizes 4K --cell-time 1ms --out run";
    collbench(dir.path(), search);
    fs::remove_file(dir.path().join("run/tuned/tune.json")).unwrap();
    let rows = fs::read_to_string(dir.path().join("env.csv")).unwrap();
    let rows = rows.lines().zip(0..).map(|(row, at)| match at {
        0 => format!("cell,{row}\n"),
        _ => format!("{},{row}\n", at - 1),
    });
    fs::write(dir.path().join("run/results.csv"), String::from_iter(rows)).unwrap();
    dir
}

#[test]
fn the_advised_variables_are_shown_first_and_a_searchs_others_are_hidden() {
    let dir = variables();
    let page = page_of(dir.path(), "env.csv");
    assert_eq!(paste(&page, dir.path(), "echo $NCCL_SOCKET_NTHREADS"), "2\n");
    assert!(page.contains("<span>Gain from the variables</span><b>2.00×</b>"));
    let data = data(&page);
    assert_eq!(
        data["sources"],
        json!(["NCCL_BUFFSIZE=1048576", "no swept variable", "NCCL_SOCKET_NTHREADS=2"])
    );
    assert_eq!((&data["advised_source"], &data["screened_sources"]), (&json!(2), &json!([])));

    assert_eq!(self::data(&page_of(dir.path(), "run"))["screened_sources"], json!([0]));
}

#[test]
#[ignore = "needs Chromium and playwright-core"]
fn real_browser_folds_the_variables_that_a_search_did_not_advise() {
    let dir = variables();
    page_of(dir.path(), "run");
    let seen = work("screened", &dir.path().join("report.html"));
    assert_eq!(seen["folded"], json!(["no swept variable", "NCCL_SOCKET_NTHREADS=2"]));
    assert_eq!(seen["opened"][2], "NCCL_BUFFSIZE=1048576");
    assert_eq!(["legend", "full_legend"].map(|key| seen[key].as_array().unwrap().len()), [2, 3]);
    // Each has only its defaults.
    let choices = seen["choices"].as_str().unwrap();
    assert!(choices.starts_with("The time at each size") && !choices.contains("Gain"), "{choices}");
}

#[test]
fn pairs_that_cannot_be_compared_get_no_empty_matrix() {
    let table = "collective,ranks,nodes,split,group,bytes,time_us,hosts\n\
                 allreduce,16,2,pairs,0,1048576,100,a b\nallgather,16,2,pairs,1,1048576,100,c d\n";
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("pairs.csv"), table).unwrap();
    assert_eq!(data(&page_of(dir.path(), "pairs.csv"))["matrices"], json!([]));
}

#[test]
fn the_settings_and_the_command_work_when_pasted() {
    let dir = grid();
    fs::rename(dir.path().join("grid.csv"), dir.path().join("it's.csv")).unwrap();
    let page = page_of(dir.path(), "it's.csv");
    let then =
        r#"test -f "$NCCL_TUNER_PLUGIN"; echo "$NCCL_TUNER_PLUGIN"; grep -c ring tuned/nccl_tuner.conf"#;
    let plugin = dir.path().canonicalize().unwrap().join("tuned/libnccl-tuner-collbench.so");
    assert_eq!(paste(&page, dir.path(), then).lines().next(), plugin.to_str());

    let overlap = Path::new(env!("CARGO_MANIFEST_DIR")).join("results/reference/h200-overlap/results.csv");
    let page = page_of(dir.path(), overlap.to_str().unwrap());
    assert_eq!(paste(&page, dir.path(), "echo $NCCL_MIN_NCHANNELS $NCCL_MAX_NCHANNELS"), "12 12\n");

    let flags =
        "sweep --backend cpu --collectives allreduce --algorithms auto --sizes 4K --cell-time 1ms --out run";
    let mut sweep = Command::new(env!("CARGO_BIN_EXE_collbench"));
    sweep.args(flags.split(' ')).args(["--label", "note=it's $HOME; twice"]).current_dir(dir.path());
    Outcome::of(&mut sweep).expect(0);
    let page = page_of(dir.path(), "run");
    fs::remove_dir_all(dir.path().join("run")).unwrap();
    paste(page.split_once(r#"id="details""#).unwrap().1, dir.path(), "");
    let manifest: Value =
        serde_json::from_slice(&fs::read(dir.path().join("run/run.json")).unwrap()).unwrap();
    assert_eq!(manifest["labels"]["note"], "it's $HOME; twice");
}

#[test]
#[ignore = "needs Chromium and playwright-core"]
fn real_browser_keeps_the_true_best_when_it_is_hidden() {
    let dir = grid();
    page_of(dir.path(), "grid.csv");
    let seen = work("hide", &dir.path().join("report.html"));
    assert_eq!(seen["best"][0].as_array().unwrap()[1..4], ["asked for ring ll, 2 channels", "+50%", "150"]);
    let (text, map) = (seen["text"].as_str().unwrap(), seen["map"].as_str().unwrap());
    assert!(text.contains("Fastest shown") && text.contains("still against the best of all"), "{text}");
    let losses = Vec::from_iter(map.lines().map(|line| line.rsplit(',').next().unwrap()));
    assert_eq!(losses, ["loss_percent", "300", "300", "300", "300", "50", "50", "50", "50"]);
}

#[test]
#[ignore = "needs Chromium and playwright-core"]
fn real_browser_shows_no_gain_that_is_within_the_intervals() {
    let dir = grid();
    let file = dir.path().join("grid.csv");
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("1024,400,399", "1024,400,90")).unwrap();
    page_of(dir.path(), "grid.csv");
    let best = browse(&dir.path().join("report.html"))["first"]["best"].take();
    assert_eq!([0, 1].map(|size| best[size].as_array().unwrap().last().unwrap()), ["1.00×", "4.00×"]);
}

#[test]
#[ignore = "needs Chromium and playwright-core"]
fn real_browser_judges_an_overlap_run_by_the_time_for_both() {
    let dir = tempfile::tempdir().unwrap();
    let run = Path::new(env!("CARGO_MANIFEST_DIR")).join("results/reference/h200-overlap/results.csv");
    assert!(page_of(dir.path(), run.to_str().unwrap()).contains("NCCL_MAX_NCHANNELS=12"));
    let seen = browse(&dir.path().join("report.html"));
    assert!(
        seen["first"]["best"][0][1].as_str().unwrap().ends_with(" 12 channels"),
        "{}",
        seen["first"]["best"]
    );
    assert!(seen["text"].as_str().unwrap().contains("Time for both (µs)"));
}

#[test]
#[ignore = "needs Chromium and playwright-core"]
fn real_browser_keeps_the_view_in_the_link() {
    let seen = work("link", &swept().path().join("run/report.html"));
    assert!(seen["set"]["workload"].as_str().unwrap().starts_with("broadcast"));
    assert_ne!(seen["set"]["ranges"], seen["unzoomed"]["ranges"]);
    for part in ["workload", "legend", "best", "charts"] {
        assert_eq!(seen["reloaded"][part], seen["unzoomed"][part]);
    }
    assert_eq!(seen["reloaded"], seen["set"]);
    assert_eq!(seen["reset"], seen["unzoomed"]);
    assert!(seen["damaged"]["workload"].as_str().unwrap().starts_with("allreduce"));
}

#[test]
#[ignore = "needs Chromium and playwright-core"]
fn real_browser_saves_pictures_and_numbers() {
    let seen = work("save", &swept().path().join("run/report.html"));
    for chart in ["latency", "bandwidth", "map", "kernel", "proxy", "timeline"] {
        assert_eq!(seen["charts"][chart]["format"], "PNG");
        assert!(seen["charts"][chart]["csv"].as_str().unwrap().lines().count() > 2, "{chart}");
    }
    let latency = &seen["charts"]["latency"];
    let text = latency["text"].to_string();
    for part in ["Time of one operation", "run: allreduce", "defaults", "tree simple"] {
        assert!(text.contains(part), "{text}");
    }
    let lines = Vec::from_iter(latency["csv"].as_str().unwrap().lines());
    let header = "line,source,cell,bytes,algorithm,protocol,channels,threads,time_us,time_low_us,time_high_us,busbw_gb_s";
    assert_eq!((lines[0], lines.len()), (header, 1 + 6 * 2));
    assert!(lines[3].starts_with("\"auto, under a limit\",run,"), "{}", lines[3]);
    assert!(seen["copied"].as_str().unwrap().ends_with(&format!("--label 'note={PLANTED}' --out run")));
}

#[test]
#[ignore = "needs Chromium and playwright-core"]
fn real_browser_keeps_a_zoomed_timelines_labels_and_follows_a_bar() {
    let seen = work("timeline", &swept().path().join("run/report.html"));
    assert!(seen["labels"][0].as_str().unwrap().starts_with("rank 0"));
    assert_eq!(seen["zoomed_labels"], seen["labels"]);
    let cell = seen["bar"].as_str().unwrap().rsplit_once("Cell ").unwrap().1;
    assert_eq!(seen["cell"], format!("The steps of cell {cell}"));
    assert_ne!(seen["cell"], seen["first_cell"]);
}

#[test]
#[ignore = "needs Chromium and playwright-core"]
fn real_browser_cuts_nothing_off_in_a_narrow_window_or_on_paper() {
    let seen = work("fit", &swept().path().join("run/report.html"));
    assert_eq!([&seen["cut_at_700"], &seen["cut_at_380"], &seen["printed"]["cut"]], [&json!([]); 3]);
    assert!(seen["printed"]["width"].as_u64().unwrap() <= 700);
    assert_eq!([&seen["printed"]["theme"], &seen["theme"]], ["light", "dark"]);
}

#[test]
#[ignore = "needs Chromium and playwright-core"]
fn real_browser_draws_every_part_of_a_sweep() {
    let dir = swept();
    collbench(dir.path(), "report run").expect(0);
    let seen = browse(&dir.path().join("report.html"));
    let (first, charts) = (&seen["first"], &seen["first"]["charts"]);
    for chart in ["latency", "bandwidth", "map", "kernel", "proxy", "timeline"] {
        assert!(charts[chart][0].is_object(), "{chart} was not drawn");
    }
    assert_eq!(
        first["legend"],
        json!(["defaults", "auto, under a limit", "ring ll", "ring simple", "tree ll", "tree simple"])
    );
    assert_eq!(seen["last_protocol"]["legend"], json!(["ring simple", "tree simple"]));
    assert_eq!(seen["last_collective_by_setting"]["legend"].as_array().unwrap().len(), 7);
    assert!(seen["hover"].as_str().unwrap().contains("95% interval"), "{}", seen["hover"]);
    for line in first["legend"].as_array().unwrap() {
        assert!(
            seen["hover"].as_str().unwrap().contains(&format!("\n{}\n", line.as_str().unwrap())),
            "{line}"
        );
    }
    assert!(seen["text"].as_str().unwrap().contains(PLANTED));

    // The line `ring ll` at 64 KiB is the faster of its two channel counts in the file.
    let mut table = csv::Reader::from_path(dir.path().join("run/results.csv")).unwrap();
    let rows = table.deserialize::<std::collections::HashMap<String, String>>().map(Result::unwrap);
    let wanted = [("collective", "allreduce"), ("algorithm", "ring"), ("protocol", "ll"), ("bytes", "65536")];
    let candidates = rows.filter(|row| wanted.iter().all(|(column, value)| row[*column] == *value));
    let fastest =
        candidates.map(|row| ["time_us", "busbw_gb_s"].map(|column| row[column].parse::<f64>().unwrap()));
    let fastest = fastest.min_by(|a, b| a[0].total_cmp(&b[0])).unwrap();
    for (chart, expected) in ["latency", "bandwidth"].into_iter().zip(fastest) {
        assert!((charts[chart][2]["y"][1].as_f64().unwrap() / expected - 1.0).abs() < 1e-5, "{chart}");
    }
}

#[test]
#[ignore = "needs Chromium and playwright-core"]
fn real_browser_overlays_logs() {
    let dir = two_logs();
    collbench(dir.path(), "report old.log new.log --out both.html").expect(0);
    let seen = browse(&dir.path().join("both.html"));
    assert_eq!(seen["first"]["legend"], json!(["old.log: defaults", "new.log: defaults"]));
    assert!(
        seen["first"]["charts"]["timeline"].is_null()
            && seen["hover"].as_str().unwrap().contains("No interval")
    );
    let text = seen["text"].as_str().unwrap();
    assert!(text.contains("From old.log to new.log") && text.contains("+25.0%"), "{text}");
}

#[test]
#[ignore = "needs Chromium and playwright-core"]
fn real_browser_copes_with_10000_cells_and_odd_names() {
    let mut table =
        "collective,algorithm,protocol,channels,ranks,bytes,time_us,time_low_us,time_high_us\n".to_owned();
    let algorithms = ["ring", "tree", "direct", "pat", &format!("msccl:{PLANTED}")];
    for index in 0..10_080 {
        let (protocol, algorithm, channels) = (index % 3, index / 3 % 5, index / 15 % 32 + 1);
        let bytes = 1024u64 << (index / 480);
        let time_us = (5 * (1 + protocol) + algorithm) as f64
            + bytes as f64 / (2e3 * ((1 + protocol) * channels) as f64);
        let setting = format!("{},{},{channels}", algorithms[algorithm], ["ll", "ll128", "simple"][protocol]);
        table += &format!("allreduce,{setting},8,{bytes},{time_us},{},{}\n", time_us * 0.99, time_us * 1.01);
    }
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("large.csv"), table).unwrap();
    collbench(dir.path(), "report large.csv").expect(0);
    let seen = browse(&dir.path().join("report.html"));
    assert_eq!(seen["first"]["legend"][1], format!("msccl:{PLANTED}"));
    assert_eq!(
        (
            seen["first"]["best"].as_array().unwrap().len(),
            seen["first"]["charts"]["map"][0]["z"].as_array().unwrap().len()
        ),
        (21, 32)
    );
    assert_eq!(seen["last_collective_by_setting"]["legend"].as_array().unwrap().len(), 60);
}

#[test]
#[ignore = "needs Chromium and playwright-core"]
fn real_browser_draws_the_node_by_node_matrix() {
    let mut table = "collective,ranks,nodes,split,group,bytes,time_us,hosts\n".to_owned();
    let hosts = ["n9", "n10", "n11", &PLANTED.replace('/', "")];
    let pairs = (0..4).flat_map(|high| (0..high).map(move |low| (low, high)));
    for (group, (low, high)) in pairs.enumerate() {
        let time_us = if low == 1 || high == 1 { 200 } else { 100 };
        table += &format!("allreduce,16,2,pairs,{group},1048576,{time_us},{} {}\n", hosts[low], hosts[high]);
    }
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("pairs.csv"), table).unwrap();
    collbench(dir.path(), "report pairs.csv").expect(0);
    let seen = browse(&dir.path().join("report.html"));
    let shares = json!([[null, 0.5, 1, 1], [0.5, null, 0.5, 0.5], [1, 0.5, null, 1], [1, 0.5, 1, null]]);
    assert_eq!(seen["first"]["charts"]["matrix"][0]["z"], shares);
    assert_eq!(seen["first"]["charts"]["latency"][0]["y"], json!([200]));
    let text = seen["text"].as_str().unwrap();
    assert!(text.contains("slow with each of 3 partners") && text.contains("--exclude=n10\n"), "{text}");
}

#[test]
#[ignore = "needs Chromium and playwright-core"]
fn real_browser_colours_no_pair_that_the_text_clears_and_lists_the_slowest() {
    let mut table = "collective,ranks,nodes,split,group,bytes,time_us,hosts\n".to_owned();
    for (group, (low, high)) in (0..4).flat_map(|high| (0..high).map(move |low| (low, high))).enumerate() {
        let time_us = if (low, high) == (1, 2) { 104 } else { 100 };
        table += &format!("allreduce,16,2,pairs,{group},1048576,{time_us},n{low} n{high}\n");
    }
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("pairs.csv"), table).unwrap();
    page_of(dir.path(), "pairs.csv");
    let seen = browse(&dir.path().join("report.html"));
    assert_eq!(seen["first"]["charts"]["matrix"][0]["z"][1], json!([1, null, 1, 1]));
    let text = seen["text"].as_str().unwrap();
    assert!(text.contains("No node, NIC or link stands out"), "{text}");
    assert!(text.contains("Speed\nn1 and n2\t96% of the median"), "{text}");
}
