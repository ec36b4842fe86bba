# Servers for one user's machine: they have no passwords, so their ports are open on loopback alone.
name: collbench
services:
  prometheus:
    image: prom/prometheus:v2.42.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=1y
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    extra_hosts: ["host.docker.internal:host-gateway"]
    ports: ["127.0.0.1:9090:9090"]
  pushgateway:
    image: prom/pushgateway:v1.5.1
    ports: ["127.0.0.1:9091:9091"]
  jaeger:
    image: jaegertracing/all-in-one:1.62.0
    environment:
      COLLECTOR_OTLP_GRPC_HOST_PORT: 0.0.0.0:4317
      COLLECTOR_OTLP_HTTP_HOST_PORT: 0.0.0.0:4318
      # Jaeger drops what overflows its queue, and still reports success. This holds a whole run of 1,000 cells.
      COLLECTOR_QUEUE_SIZE: "3000000"
      # It keeps traces in memory, and beyond this many forgets the oldest. A cell has one to three.
      MEMORY_MAX_TRACES: "30000"
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318", "127.0.0.1:16686:16686"]
  grafana:
    image: grafana/grafana:13.2.3
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
    volumes:
      - ./provisioning:/etc/grafana/provisioning:ro
      - ./json:/var/lib/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
volumes:
  prometheus:
