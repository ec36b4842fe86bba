//! `--overlap`: a matrix product beside each cell.

use crate::stand_in::stand_in_nccl;
use crate::{Row, Sweep, columns, sweep, sweep_with};

const SMALL: &str = "--backend cpu --ranks 2 --algorithms ring --protocols simple --cell-time 1ms";

fn on_both_engines(flags: &str) -> Sweep {
    sweep(&format!("{SMALL} --engine native,nccl --nccl-lib {} {flags}", stand_in_nccl(23207)))
}

/// What holds of the times on any machine, however busy.
fn assert_consistent(row: &Row) {
    let figure = |column: &str| row[column].parse::<f64>().unwrap();
    assert!(figure("both_samples") >= 6.0 && figure("both_low_us") <= figure("both_us"), "{row:?}");
    for part in ["product", "collective"] {
        let [alone_us, beside_us] = ["alone", "beside"].map(|when| figure(&format!("{part}_{when}_us")));
        assert!(alone_us > 0.0 && beside_us > 0.0 && beside_us <= figure("both_us"), "{row:?}");
        assert!((figure(&format!("{part}_slowdown")) * alone_us / beside_us - 1.0).abs() < 1e-5, "{row:?}");
    }
}

#[test]
fn both_engines_run_beside_a_product() {
    let run = on_both_engines("--sizes 64K --channels 1,2 --overlap gemm:32x16x40");
    let rows = run.rows(0);
    let expected = ["native 1", "native 2", "nccl 1", "nccl 2"].map(|cell| format!("{cell} gemm:32x16x40 0"));
    assert_eq!(columns(&rows, "engine channels overlap wrong"), expected);
    rows.iter().for_each(assert_consistent);

    assert_eq!(run.stdout.matches("eager, beside gemm:32x16x40\n").count(), 2, "{}", run.stdout);
    let metrics = std::fs::read_to_string(run.folder().join("metrics.prom")).unwrap();
    assert_eq!(metrics.lines().filter(|line| line.starts_with("collbench_overlap_seconds{")).count(), 4 * 5);
    let report = std::fs::read_to_string(run.folder().join("report.html")).unwrap();
    assert!(report.contains("Time for both against the channel limit"));
}

#[test]
fn rows_without_times_keep_their_columns_and_the_run_resumes() {
    let flags =
        format!("{SMALL} --collectives sendrecv,allreduce --sizes 1K --channels 1 --overlap gemm:8x8x8");
    let run = sweep(&format!("{flags} --plant-fault flipped-byte"));
    assert_eq!(columns(&run.rows(1), "status overlap both_us"), ["skipped gemm:8x8x8 ", "wrong gemm:8x8x8 "]);

    let run = sweep(&flags);
    let results = run.folder().join("results.csv");
    let text = std::fs::read_to_string(&results).unwrap();
    std::fs::write(&results, &text[..text.len() - 20]).unwrap();
    let resume = |flags: &str| sweep(&format!("{flags} --resume --out {}", run.folder().display()));
    let changed = resume(&flags.replace("8x8x8", "8x8x9"));
    assert!(changed.code == 2 && changed.stderr.contains("--overlap"), "{}", changed.stderr);
    assert_eq!(resume(&flags).code, 0);
    assert_consistent(&run.rows(0)[1]);
}

#[test]
fn only_a_sweep_with_a_product_has_its_columns() {
    assert!(
        !sweep(&format!("{SMALL} --sizes 1K --channels 1 --overlap none")).rows(0)[0].contains_key("overlap")
    );
    for (work, message) in [("gemn", "Did you mean `gemm`?"), ("gemm:4096", "is not gemm:MxNxK")] {
        let run = sweep(&format!("{SMALL} --overlap {work}"));
        assert!(run.code == 2 && run.stderr.contains(message), "{}", run.stderr);
    }
}

#[test]
#[ignore = "needs a GPU, NCCL and cuBLAS"]
fn both_engines_run_beside_cublas_on_a_gpu() {
    let library = std::env::var("COLLBENCH_NCCL").expect("COLLBENCH_NCCL is not set");
    let flags = format!(
        "--backend cuda --ranks 2 --engine native,nccl --nccl-lib {library} --algorithms ring --protocols simple \
         --sizes 64M --channels 1,32 --launch eager,graph --timeout 10s --overlap gemm"
    );
    let rows = sweep(&flags).rows(0);
    assert_eq!(columns(&rows, "status overlap note"), ["ok gemm:8192x8192x8192 "; 8]);
    rows.iter().for_each(assert_consistent);

    let run = sweep_with(&flags, &[("COLLBENCH_CUBLAS", "/nowhere/libcublas.so")]);
    assert!(run.code == 2 && run.stderr.contains("COLLBENCH_CUBLAS"), "{}", run.stderr);
}
