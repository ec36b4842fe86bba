rule_files: [live-alerts.yml]
evaluation_interval: 5s
tests:
  - name: in a pipeline, the rank at the end of the waits is missing
    interval: 30s
    input_series:
      - { series: 'collbench_job_rank_info{run="j",rank="0",host="n0"}', values: 1x20 }
      - { series: 'collbench_job_rank_info{run="j",rank="1",host="n1"}', values: 1x20 }
      - { series: 'collbench_job_rank_info{run="j",rank="2",host="n2"}', values: 1x20 }
      - { series: 'collbench_job_last_call_begun{run="j",rank="0",communicator="a",position="0"}', values: 9x20 }
      - { series: 'collbench_job_rank_running_seconds{run="j",rank="0"}', values: 0x20 }
      - { series: 'collbench_job_last_call_begun{run="j",rank="1",communicator="a",position="1"}', values: 9x20 }
      - { series: 'collbench_job_rank_running_seconds{run="j",rank="1"}', values: 70x20 }
      - { series: 'collbench_job_last_call_begun{run="j",rank="2",communicator="a",position="2"}', values: 9x20 }
      - { series: 'collbench_job_rank_running_seconds{run="j",rank="2"}', values: 70x20 }
      - { series: 'collbench_job_stalled_call{run="j",rank="1",communicator="a",peer="0"}', values: 500x20 }
      - { series: 'collbench_job_stalled_call{run="j",rank="2",communicator="a",peer="1"}', values: 500x20 }
    alert_rule_test:
      - eval_time: 1m
        alertname: CollbenchRankMissing
        exp_alerts:
          - exp_labels: { run: j, rank: "0", host: n0, severity: critical }
            exp_annotations: { summary: "Job j waits for rank 0 on n0." }
      - eval_time: 1m
        alertname: CollbenchJobStuck
        exp_alerts:
          - exp_labels: { run: j, severity: critical }
            exp_annotations: { summary: "Job j is stuck. Ranks that have waited beyond the threshold: 2." }

  - name: a late rank is named, but not a stage of a pipeline that waits less than the other
    interval: 30s
    input_series:
      - { series: 'collbench_job_rank_info{run="j",rank="3",host="n3"}', values: 1x20 }
      - { series: 'collbench_job_rank_info{run="j",rank="0",host="n0"}', values: 1x20 }
      - { series: 'collbench_job_rank_gpu_seconds_total{run="j",rank="0"}', values: 0+3x20 }
      - { series: 'collbench_job_bulk_bytes_total{run="j",rank="0",communicator="stage0"}', values: 0+1000x20 }
      - { series: 'collbench_job_rank_gpu_seconds_total{run="j",rank="1"}', values: 0+3x20 }
      - { series: 'collbench_job_bulk_bytes_total{run="j",rank="1",communicator="stage0"}', values: 0+1000x20 }
      - { series: 'collbench_job_rank_gpu_seconds_total{run="j",rank="2"}', values: 0+3x20 }
      - { series: 'collbench_job_bulk_bytes_total{run="j",rank="2",communicator="stage0"}', values: 0+1000x20 }
      - { series: 'collbench_job_rank_gpu_seconds_total{run="j",rank="3"}', values: 0+9x20 }
      - { series: 'collbench_job_bulk_bytes_total{run="j",rank="3",communicator="stage1"}', values: 0+1000x20 }
      - { series: 'collbench_job_rank_gpu_seconds_total{run="j",rank="4"}', values: 0+12x20 }
      - { series: 'collbench_job_bulk_bytes_total{run="j",rank="4",communicator="stage1"}', values: 0+1000x20 }
      - { series: 'collbench_job_rank_gpu_seconds_total{run="j",rank="5"}', values: 0+12x20 }
      - { series: 'collbench_job_bulk_bytes_total{run="j",rank="5",communicator="stage1"}', values: 0+1000x20 }
      - { series: 'collbench_job_bulk_bytes_total{run="j",rank="0",communicator="embedding"}', values: 0+1000x20 }
      - { series: 'collbench_job_bulk_bytes_total{run="j",rank="3",communicator="embedding"}', values: 0+1000x20 }
    alert_rule_test:
      - eval_time: 8m
        alertname: CollbenchRankLate
        exp_alerts:
          - exp_labels: { run: j, rank: "3", host: n3, severity: warning }
            exp_annotations: { summary: "In job j, the others wait for rank 3 on n3 10% of the time." }
      - { eval_time: 8m, alertname: CollbenchRankMissing, exp_alerts: [] }

  - name: a short wait is no alarm, and rules that are ignored are one
    interval: 30s
    input_series:
      - { series: 'collbench_job_rank_info{run="j",rank="0",host="n0"}', values: 1x20 }
      - { series: 'collbench_job_rank_info{run="j",rank="1",host="n1"}', values: 1x20 }
      - { series: 'collbench_job_rank_gpu_seconds_total{run="j",rank="0"}', values: 0+3x20 }
      - { series: 'collbench_job_bulk_bytes_total{run="j",rank="0",communicator="a",position="0"}', values: 0+1000x20 }
      - { series: 'collbench_job_rank_gpu_seconds_total{run="j",rank="1"}', values: 0+3x5 48+3x14 }
      - { series: 'collbench_job_bulk_bytes_total{run="j",rank="1",communicator="a",position="1"}', values: 0+1000x20 }
      - { series: 'collbench_job_calls_total{run="j",rule="ignored"}', values: 0+5x20 }
    alert_rule_test:
      - { eval_time: 4m, alertname: CollbenchRankLate, exp_alerts: [] }
      - { eval_time: 6m, alertname: CollbenchRankLate, exp_alerts: [] }
      - eval_time: 4m
        alertname: CollbenchRulesIgnored
        exp_alerts:
          - exp_labels: { run: j, severity: warning }
            exp_annotations: { summary: "Job j makes calls that do not follow its tuned rules." }
