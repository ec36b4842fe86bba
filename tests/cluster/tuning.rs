//! `sweep --tune` in a job of several processes.

use crate::network::Network;
use crate::process::Process;
use crate::stand_in::stand_in_nccl;
use crate::{Site, all_succeed};

#[test]
fn every_process_searches_and_then_loads_the_plugin() {
    let site = Site::new();
    let flags = "--tune --json --backend cpu --sizes 2K..16K --channels 4 --cell-time 1ms --trace off";
    let flags = format!("{flags} --engine nccl --nccl-lib {}", stand_in_nccl(23207));
    // Any rank that did not follow the rule would hold the others up.
    let ended = site.run(&flags, &["STAND_IN_SLOW_RING_LL=1", "STAND_IN_SLOW_RING_LL=1 --ranks 2"]);
    all_succeed(&ended);
    let advice: serde_json::Value = serde_json::from_str(&ended[0].stdout).unwrap();
    assert!(advice["confirmation"]["gain"]["low"].as_f64() > Some(1.0), "{advice:#}");
    assert!(advice["rules"][0]["ranks"] == 3 && ended[1].stdout.is_empty());
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn real_hosts_stand_for_one_node_of_a_job_only_under_nccl_which_may_count_them_as_one() {
    let network = Network::new(2);
    let swept = |engine: &str, environment: &str| {
        let site = Site::new();
        let table = site.scratch.path().join("job.csv");
        std::fs::write(
            &table,
            "collective,ranks,nodes,bytes,calls\nallreduce,2,1,4K,1\nallreduce,2,1,8K,1\n",
        )
        .unwrap();
        let cells = "--backend cpu --algorithms auto --cell-time 1ms";
        let flags = format!("{cells} --engine {engine} --workload {}", table.display());
        let processes = network.start(&site, environment, &flags);
        (Vec::from_iter(processes.into_iter().map(Process::wait)), site.distinct("bytes status"))
    };
    let (refused, rows) = swept("native --channels auto", "STAND_IN_ONE_DOMAIN=1");
    refused[0].assert(
        2,
        "2 ranks on 2 nodes do not divide into the groups of allreduce of 4 KiB to 8 KiB on 2 ranks",
    );
    assert!(rows.is_empty());
    let nccl = format!("nccl --nccl-lib {}", stand_in_nccl(23207));
    let (accepted, rows) = swept(&format!("{nccl} --channels auto"), "STAND_IN_ONE_DOMAIN=1");
    all_succeed(&accepted);
    assert_eq!(rows, ["4096 ok", "8192 ok"]);
    // Where it counts two nodes, a search ends with its first size.
    let (refused, rows) = swept(&format!("{nccl} --channels 2 --tune --tune-env off"), "NCCL_HOSTID=$$");
    refused[0].assert(2, "It has groups of 2 ranks on 1 node. The rows are of 2 ranks on 2 nodes");
    assert_eq!(rows.len(), 1, "{rows:?}");
}
