groups:
  - name: collbench
    rules:
      # A Pushgateway or a text file serves a run long after its end, so alerts go by its last progress.
      # A killed sweep's metrics and a bare table's have none. For them, the push stands in.
      - record: run:collbench_last_progress:age_seconds
        expr: >
          time() - (
            max by (run) (last_over_time(collbench_last_progress_timestamp_seconds[1h]))
            or max by (run) (last_over_time(push_time_seconds{job="collbench"}[1h])))

      # The look back keeps the alert up after a short sweep has exited.
      - alert: CollbenchWrongData
        expr: >
          max by (run) (last_over_time(collbench_cells_total{status="wrong"}[1h])) > 0
          unless on (run) run:collbench_last_progress:age_seconds > 3600
        labels:
          severity: critical
        annotations:
          summary: "Run {{ $labels.run }} computed wrong results in {{ $value }} cells."

      # A link that carried little has too few messages to judge.
      - record: link:collbench_link_wire_bytes:last
        expr: >
          max by (run, rank, peer) (last_over_time(collbench_link_wire_bytes_total[1h])) > 64 * 1024 * 1024
          unless on (run) run:collbench_last_progress:age_seconds > 3600

      # A tree's links and a ring's differ in rate when all is well. So a link is compared only with those
      # that carried about as many bytes and messages, which these two labels tell in half octaves.
      - record: link:collbench_link_wire_bytes:per_second
        expr: >
          link:collbench_link_wire_bytes:last
          / max by (run, rank, peer) (last_over_time(collbench_link_wire_seconds_total[1h]))
          * on (run, rank, peer) group_left (bytes_class)
            count_values by (run, rank, peer) ("bytes_class", round(2 * log2(link:collbench_link_wire_bytes:last)))
          * on (run, rank, peer) group_left (messages_class)
            count_values by (run, rank, peer) ("messages_class", round(2 * log2(
              max by (run, rank, peer) (last_over_time(collbench_link_wire_messages_total[1h])))))

      - alert: CollbenchSlowLink
        expr: >
          max by (run, rank, peer) (
            link:collbench_link_wire_bytes:per_second
            / on (run, bytes_class, messages_class) group_left ()
            quantile by (run, bytes_class, messages_class) (0.5, link:collbench_link_wire_bytes:per_second)
          ) <= 0.5
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            In run {{ $labels.run }}, rank {{ $labels.rank }} sends to rank {{ $labels.peer }} at
            {{ $value | humanizePercentage }} of the rate of similar links.

      - alert: CollbenchSweepStalled
        expr: time() - collbench_last_progress_timestamp_seconds > 600 and collbench_running == 1
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} has ended no cell for 10 minutes."
