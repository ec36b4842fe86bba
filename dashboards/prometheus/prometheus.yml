global:
  scrape_interval: 5s
  evaluation_interval: 30s
rule_files: [alerts.yml, live-alerts.yml]
scrape_configs:
  - job_name: collbench
    static_configs:
      - targets: ["host.docker.internal:9464"]
  - job_name: pushgateway
    honor_labels: true
    # Each scrape gets every run that the gateway holds.
    scrape_interval: 1m
    scrape_timeout: 1m
    static_configs:
      - targets: ["pushgateway:9091"]
