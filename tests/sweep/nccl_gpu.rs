//! The NCCL engine with the real library, which `COLLBENCH_NCCL` names. It must be able to share a GPU.

use crate::{Row, Sweep, columns, sweep_with};

fn on_gpu(flags: &str, environment: &[(&str, &str)]) -> Sweep {
    let library = std::env::var("COLLBENCH_NCCL").expect("COLLBENCH_NCCL is not set");
    sweep_with(
        &format!("--backend cuda --nccl-lib {library} --cell-time 1ms --timeout 10s {flags}"),
        environment,
    )
}

/// The rows of a sweep in which every cell ran and no step was lost.
fn all_ok(run: &Sweep) -> Vec<Row> {
    let rows = run.rows(0);
    assert!(
        rows.iter().all(|row| row["status"] == "ok") && !run.stderr.contains("overflowed"),
        "{}{rows:?}",
        run.stderr
    );
    rows
}

#[test]
#[ignore = "needs a GPU and NCCL"]
fn both_engines_pass_every_collective_on_a_gpu() {
    for (ranks, launch) in [(2, "eager"), (4, "graph"), (8, "eager")] {
        let flags =
            "--engine native,nccl --collectives all --algorithms auto --channels auto --sizes 1000,2000004";
        let run = on_gpu(&format!("{flags} --ranks {ranks} --launch {launch} --roots 1"), &[]);
        let rows = all_ok(&run);
        assert_eq!(rows.len(), 2 * 10 * 2);
        let steps = run.table("steps.csv");
        for row in rows.iter().filter(|row| row["engine"] == "nccl") {
            let kernels =
                steps.iter().filter(|step| step["cell"] == row["cell"] && step["phase"] == "unsplit");
            let longest_us =
                kernels.map(|step| step["max_ns"].parse::<f64>().unwrap() / 1e3).fold(0.0, f64::max);
            let channels: u32 = row["channels_used"].parse().unwrap();
            assert!((1..=64).contains(&channels) && longest_us > 0.0, "{row:?}");
            assert_eq!([&row["nccl_nodes"], &row["tuner"]], ["1", ""], "{row:?}");
        }
    }
}

#[test]
#[ignore = "needs a GPU and NCCL"]
fn every_type_and_operation_is_exact_with_nccl_on_a_gpu() {
    let flags = "--engine nccl --ranks 3 --algorithms auto --channels auto --sizes 100008 --trace off";
    assert_eq!(
        all_ok(&on_gpu(&format!("{flags} --dtypes all --ops all --placements in"), &[])).len(),
        12 * 6
    );
}

#[test]
#[ignore = "needs a GPU and NCCL"]
fn forced_cells_override_a_file_on_a_gpu() {
    let conf = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&conf, "NCCL_MAX_NCHANNELS=2\nNCCL_MAX_CTAS=2\nNCCL_ALGO=Tree\nNCCL_PROTO=LL\n").unwrap();
    let flags =
        "--engine nccl --ranks 2 --algorithms auto,ring,nvls --protocols simple --channels 6 --sizes 16M";
    let rows = on_gpu(flags, &[("NCCL_CONF_FILE", conf.path().to_str().unwrap())]).rows(0);
    assert_eq!(
        columns(&rows, "status algorithm_used protocol_used channels_used"),
        ["ok tree ll 2", "ok tree ll 6", "ok ring simple 6", "skipped   "]
    );
}

#[test]
#[ignore = "needs a GPU and NCCL"]
fn a_count_runs_what_the_nchannels_pair_does_on_a_gpu() {
    let flags = "--engine nccl --ranks 4 --collectives allreduce,allgather,reducescatter,broadcast,reduce --roots 1 \
                 --algorithms auto --channels 12 --sizes 16K..16M:x4 --trace off";
    // Only the baseline, which comes first, keeps these.
    let rows = all_ok(&on_gpu(flags, &[("NCCL_MIN_NCHANNELS", "12"), ("NCCL_MAX_NCHANNELS", "12")]));
    assert_eq!(rows.len(), 5 * 6 * 2);
    for pair in rows.chunks(2) {
        assert_eq!(columns(pair, "channels"), ["auto", "12"]);
        let ran = columns(pair, "collective bytes algorithm_used protocol_used channels_used threads_used");
        assert_eq!(ran[0], ran[1]);
    }
}

#[test]
#[ignore = "needs a GPU and NCCL"]
fn virtual_nodes_give_proxy_steps_on_a_gpu() {
    let flags = "--engine nccl --ranks 2 --virtual-nodes 2 --algorithms ring --protocols simple --channels 2 --sizes 4M";
    let run = on_gpu(flags, &[]);
    assert_eq!(columns(&all_ok(&run), "nodes nccl_nodes"), ["2 2"]);
    let steps = run.table("steps.csv");
    let total = |phase: &str, column: &str| -> u64 {
        steps.iter().filter(|row| row["phase"] == phase).map(|row| row[column].parse::<u64>().unwrap()).sum()
    };
    // Each of the two ranks sends the size once, and has a kernel on each of the two channels.
    let operations = total("unsplit", "steps") / 4;
    assert_eq!([total("send_wire", "bytes"), total("recv_flush", "bytes")], [operations * (8 << 20); 2]);
}

#[test]
#[ignore = "needs a GPU and NCCL"]
fn a_hung_kernel_costs_one_row_on_a_gpu() {
    let flags = "--engine nccl --ranks 2 --algorithms auto --channels auto --sizes 1K,2K --plant-fault stall";
    let library = std::env::var("COLLBENCH_NCCL").expect("COLLBENCH_NCCL is not set");
    let rows = sweep_with(&format!("{flags} --nccl-lib {library} --timeout 1s"), &[]).rows(1);
    assert_eq!(columns(&rows, "status"), ["timeout", "timeout"]);
}
