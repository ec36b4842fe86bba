# Each watcher of `collbench watch` sees only its own ranks. These rules join all of a job's.
groups:
  - name: collbench-live
    interval: 5s
    rules:
      - alert: CollbenchJobStuck
        expr: count by (run) (count by (run, rank) (collbench_job_stalled_call))
        labels:
          severity: critical
        annotations:
          summary: "Job {{ $labels.run }} is stuck. Ranks that have waited beyond the threshold: {{ $value }}."

      # A rank that has not begun a collective in which others wait, or is the peer of a send or receive that waits.
      # One that waits in another call is cleared.
      - record: rank:collbench_job_missing:info
        expr: >
          collbench_job_rank_info
          and on (run, rank) (
            collbench_job_last_call_begun
              < on (run, communicator) group_left () max by (run, communicator) (collbench_job_stalled_call{peer=""})
            or collbench_job_last_call_begun
              and on (run, communicator, position)
              label_replace(collbench_job_stalled_call{peer!=""}, "position", "$1", "peer", "(.*)"))
          unless on (run, rank) collbench_job_rank_running_seconds > 1

      # Nodes are scraped at different moments, so for one scrape a rank that is catching up may seem missing.
      - alert: CollbenchRankMissing
        expr: max by (run, rank, host) (rank:collbench_job_missing:info)
        for: 10s
        labels:
          severity: critical
        annotations:
          summary: "Job {{ $labels.run }} waits for rank {{ $labels.rank }} on {{ $labels.host }}."

      # Ranks that share large collectives do the same work, and the late one spends the least time in NCCL's kernels.
      - record: member:collbench_job_rank_gpu_seconds:rate2m
        expr: >
          (rate(collbench_job_bulk_bytes_total[2m]) > 0) * 0
          + on (run, rank) group_left () max by (run, rank) (rate(collbench_job_rank_gpu_seconds_total[2m]))

      - record: member:collbench_job_late:ratio
        expr: >
          quantile by (run, communicator) (0.75, member:collbench_job_rank_gpu_seconds:rate2m)
          - on (run, communicator) group_right () member:collbench_job_rank_gpu_seconds:rate2m

      # A pair may join the two ends of a pipeline, whose work differs. So pairs count only where there is nothing
      # larger, and then a rank must stand out in all of them.
      - record: rank:collbench_job_late:ratio
        expr: >
          max by (run, rank) (
            member:collbench_job_late:ratio
            and on (run, communicator) count by (run, communicator) (member:collbench_job_late:ratio) > 2)
          or min by (run, rank) (member:collbench_job_late:ratio)

      # A wait in two communicators at once counts twice, so a rank that waits in only one seems half as late.
      - alert: CollbenchRankLate
        expr: >
          (rank:collbench_job_late:ratio > 0.05
            and rank:collbench_job_late:ratio
              > on (run) group_left () 2 / 3 * max by (run) (rank:collbench_job_late:ratio))
          * on (run, rank) group_left (host) max by (run, rank, host) (collbench_job_rank_info)
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: >-
            In job {{ $labels.run }}, the others wait for rank {{ $labels.rank }} on {{ $labels.host }}
            {{ $value | humanizePercentage }} of the time.

      - alert: CollbenchRulesIgnored
        expr: sum by (run) (rate(collbench_job_calls_total{rule="ignored"}[2m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.run }} makes calls that do not follow its tuned rules."
