rule_files: [alerts.yml]
tests:
  - name: wrong data outlasts the sweep, and a healthy run is quiet
    interval: 1m
    input_series:
      - { series: 'collbench_cells_total{run="bad",status="wrong"}', values: 0 0 2 stale }
      - { series: 'collbench_cells_total{run="good",status="wrong"}', values: 0x30 }
      - { series: 'collbench_cells_total{run="good",status="ok"}', values: 0+10x30 }
    alert_rule_test:
      - { eval_time: 1m, alertname: CollbenchWrongData, exp_alerts: [] }
      - eval_time: 30m
        alertname: CollbenchWrongData
        exp_alerts:
          - exp_labels: { run: bad, severity: critical }
            exp_annotations: { summary: Run bad computed wrong results in 2 cells. }

  - name: a slow link is named, but not one that is a little slower, differently used or barely used
    interval: 1m
    input_series:
      # Five alike, of which one is slow.
      - { series: 'collbench_link_wire_bytes_total{run="r",rank="0",peer="1"}', values: 1000000000x10 }
      - { series: 'collbench_link_wire_messages_total{run="r",rank="0",peer="1"}', values: 1000x10 }
      - { series: 'collbench_link_wire_seconds_total{run="r",rank="0",peer="1"}', values: 1x10 }
      - { series: 'collbench_link_wire_bytes_total{run="r",rank="1",peer="2"}', values: 1000000000x10 }
      - { series: 'collbench_link_wire_messages_total{run="r",rank="1",peer="2"}', values: 1000x10 }
      - { series: 'collbench_link_wire_seconds_total{run="r",rank="1",peer="2"}', values: 4x10 }
      - { series: 'collbench_link_wire_bytes_total{run="r",rank="2",peer="3"}', values: 1000000000x10 }
      - { series: 'collbench_link_wire_messages_total{run="r",rank="2",peer="3"}', values: 1000x10 }
      - { series: 'collbench_link_wire_seconds_total{run="r",rank="2",peer="3"}', values: 1x10 }
      - { series: 'collbench_link_wire_bytes_total{run="r",rank="3",peer="4"}', values: 1000000000x10 }
      - { series: 'collbench_link_wire_messages_total{run="r",rank="3",peer="4"}', values: 1000x10 }
      - { series: 'collbench_link_wire_seconds_total{run="r",rank="3",peer="4"}', values: 1.5x10 }
      - { series: 'collbench_link_wire_bytes_total{run="r",rank="4",peer="0"}', values: 1000000000x10 }
      - { series: 'collbench_link_wire_messages_total{run="r",rank="4",peer="0"}', values: 1000x10 }
      - { series: 'collbench_link_wire_seconds_total{run="r",rank="4",peer="0"}', values: 1x10 }
      # Smaller messages.
      - { series: 'collbench_link_wire_bytes_total{run="r",rank="0",peer="2"}', values: 1000000000x10 }
      - { series: 'collbench_link_wire_messages_total{run="r",rank="0",peer="2"}', values: 90000x10 }
      - { series: 'collbench_link_wire_seconds_total{run="r",rank="0",peer="2"}', values: 9x10 }
      # Barely used.
      - { series: 'collbench_link_wire_bytes_total{run="r",rank="4",peer="2"}', values: 1000x10 }
      - { series: 'collbench_link_wire_messages_total{run="r",rank="4",peer="2"}', values: 1x10 }
      - { series: 'collbench_link_wire_seconds_total{run="r",rank="4",peer="2"}', values: 1x10 }
      - { series: 'collbench_link_wire_bytes_total{run="r",rank="2",peer="4"}', values: 1000x10 }
      - { series: 'collbench_link_wire_messages_total{run="r",rank="2",peer="4"}', values: 1x10 }
      - { series: 'collbench_link_wire_seconds_total{run="r",rank="2",peer="4"}', values: 9x10 }
    alert_rule_test:
      - eval_time: 5m
        alertname: CollbenchSlowLink
        exp_alerts:
          - exp_labels: { run: r, rank: "1", peer: "2", severity: warning }
            exp_annotations: { summary: "In run r, rank 1 sends to rank 2 at 25% of the rate of similar links." }

  - name: the alerts of a pushed run end an hour after the run, though its series stay
    interval: 1m
    input_series:
      - { series: 'collbench_cells_total{run="ended",status="wrong"}', values: 2x200 }
      - { series: 'collbench_last_progress_timestamp_seconds{run="ended"}', values: 0x200 }
      # It is pushed again and again.
      - { series: 'push_time_seconds{job="collbench",run="ended"}', values: 0+60x200 }
      - { series: 'collbench_link_wire_bytes_total{run="ended",rank="0",peer="1"}', values: 1000000000x200 }
      - { series: 'collbench_link_wire_messages_total{run="ended",rank="0",peer="1"}', values: 1000x200 }
      - { series: 'collbench_link_wire_seconds_total{run="ended",rank="0",peer="1"}', values: 1x200 }
      - { series: 'collbench_link_wire_bytes_total{run="ended",rank="1",peer="0"}', values: 1000000000x200 }
      - { series: 'collbench_link_wire_messages_total{run="ended",rank="1",peer="0"}', values: 1000x200 }
      - { series: 'collbench_link_wire_seconds_total{run="ended",rank="1",peer="0"}', values: 9x200 }
      - { series: 'collbench_cells_total{run="killed",status="wrong"}', values: 3x200 }
      - { series: 'push_time_seconds{job="collbench",run="killed"}', values: 0x200 }
      - { series: 'collbench_cells_total{run="moving",status="wrong"}', values: 4x200 }
      - { series: 'collbench_last_progress_timestamp_seconds{run="moving"}', values: 0+60x200 }
    alert_rule_test:
      - eval_time: 59m
        alertname: CollbenchWrongData
        exp_alerts:
          - exp_labels: { run: ended, severity: critical }
            exp_annotations: { summary: Run ended computed wrong results in 2 cells. }
          - exp_labels: { run: killed, severity: critical }
            exp_annotations: { summary: Run killed computed wrong results in 3 cells. }
          - &moving
            exp_labels: { run: moving, severity: critical }
            exp_annotations: { summary: Run moving computed wrong results in 4 cells. }
      - eval_time: 59m
        alertname: CollbenchSlowLink
        exp_alerts:
          - exp_labels: { run: ended, rank: "1", peer: "0", severity: warning }
            exp_annotations: { summary: "In run ended, rank 1 sends to rank 0 at 20% of the rate of similar links." }
      - { eval_time: 62m, alertname: CollbenchWrongData, exp_alerts: [*moving] }
      - { eval_time: 62m, alertname: CollbenchSlowLink, exp_alerts: [] }
      - { eval_time: 3h, alertname: CollbenchWrongData, exp_alerts: [*moving] }

  - name: a stalled sweep is named, but not one that moves or has ended
    interval: 1m
    input_series:
      - { series: 'collbench_last_progress_timestamp_seconds{run="stuck"}', values: 0x20 }
      - { series: 'collbench_running{run="stuck"}', values: 1x20 }
      - { series: 'collbench_last_progress_timestamp_seconds{run="moving"}', values: 0+60x20 }
      - { series: 'collbench_running{run="moving"}', values: 1x20 }
      - { series: 'collbench_last_progress_timestamp_seconds{run="ended"}', values: 0x20 }
      - { series: 'collbench_running{run="ended"}', values: 0x20 }
    alert_rule_test:
      - { eval_time: 9m, alertname: CollbenchSweepStalled, exp_alerts: [] }
      - eval_time: 12m
        alertname: CollbenchSweepStalled
        exp_alerts:
          - exp_labels: { run: stuck, severity: warning }
            exp_annotations: { summary: Run stuck has ended no cell for 10 minutes. }
