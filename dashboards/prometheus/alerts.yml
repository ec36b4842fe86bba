groups:
  - name: collbench
    rules:
      # The look back keeps the alert up after a short sweep has exited.
      - alert: CollbenchWrongData
        expr: max by (run) (last_over_time(collbench_cells_total{status="wrong"}[1h])) > 0
        labels:
          severity: critical
        annotations:
          summary: "Run {{ $labels.run }} computed wrong results in {{ $value }} cells."

      # A link that carried little has too few messages to judge.
      - record: run_rank_peer:collbench_link_wire_bytes:per_second
        expr: >
          (max by (run, rank, peer) (last_over_time(collbench_link_wire_bytes_total[1h])) > 64 * 1024 * 1024)
          / max by (run, rank, peer) (last_over_time(collbench_link_wire_seconds_total[1h]))

      - alert: CollbenchSlowLink
        expr: >
          run_rank_peer:collbench_link_wire_bytes:per_second
          / on (run) group_left () quantile by (run) (0.5, run_rank_peer:collbench_link_wire_bytes:per_second)
          <= 0.5
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            In run {{ $labels.run }}, rank {{ $labels.rank }} sends to rank {{ $labels.peer }} at
            {{ $value | humanizePercentage }} of the median link's rate.

      - alert: CollbenchSweepStalled
        expr: time() - collbench_last_progress_timestamp_seconds > 600 and collbench_running == 1
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} has ended no cell for 10 minutes."
