//! `sweep --tune` in a job of several processes.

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
