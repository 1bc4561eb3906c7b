# `docker compose up` serves the demo graph on 127.0.0.1:50051. docs/your-own-graph.md covers the rest.
# The demo has its own graph name, models and port, so it never mixes with your data.
name: sageserve

x-redis: &redis
  build: {context: ., target: redis}
  restart: unless-stopped
  healthcheck:
    test: [CMD-SHELL, redis-cli ping | grep -q PONG]
    interval: 2s
    retries: 300

x-server: &server
  build: .
  restart: unless-stopped
  stop_grace_period: 30s
  # Open inside the compose network, and published on loopback only.
  command: [serve, --host, 0.0.0.0, --insecure, --metrics-host, 0.0.0.0, --metrics-port, "9090"]

x-demo: &demo
  SAGESERVE_STORE: redis://redis:6379
  SAGESERVE_GRAPH: demo
  SAGESERVE_MODELS: /demo/models

x-own: &own
  SAGESERVE_STORE: redis://redis:6379
  SAGESERVE_GRAPH: default
  SAGESERVE_MODELS: /models

x-cluster: &cluster
  <<: *demo
  SAGESERVE_STORE: redis+cluster://172.30.51.11:6379,172.30.51.12:6379,172.30.51.13:6379

x-shard: &shard
  <<: *redis
  profiles: [cluster]
  command: [redis-server, /etc/redis.conf, --protected-mode, "no", --cluster-enabled, "yes"]

x-cluster-server: &cluster-server
  <<: *server
  profiles: [cluster]
  environment: *cluster
  networks: [cluster]
  depends_on: {cluster-load: {condition: service_completed_successfully}}

services:
  redis:
    <<: *redis
    command: [redis-server, /etc/redis.conf, --protected-mode, "no"]
    volumes: [graph:/data]

  demo-load:
    build: .
    command: [load, /demo/graph, --once]
    environment: *demo
    depends_on: {redis: {condition: service_healthy}}

  demo:
    <<: *server
    environment: *demo
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9090:9090"]
    depends_on: {demo-load: {condition: service_completed_successfully}}

  # Any sageserve command, with TensorFlow, on the files in ./data.
  train:
    profiles: [train]
    build: {context: ., args: {EXTRAS: "[train]"}}
    command: [train, /data]
    environment: *own
    volumes:
      # In the long form, since the short one takes a bare folder name for a volume's.
      - {type: bind, source: "${SAGESERVE_DATA:-./data}", target: /data, read_only: true}
      - models:/models
    depends_on: {redis: {condition: service_healthy}}

  server:
    <<: *server
    profiles: [own]
    environment: *own
    volumes: [models:/models:ro]
    ports: ["127.0.0.1:50052:50051", "127.0.0.1:9091:9090"]
    depends_on: {redis: {condition: service_healthy}}

  # Cluster nodes find each other by address, so theirs are fixed.
  shard-1:
    <<: *shard
    volumes: [shard-1:/data]
    networks: {cluster: {ipv4_address: 172.30.51.11}}
  shard-2:
    <<: *shard
    volumes: [shard-2:/data]
    networks: {cluster: {ipv4_address: 172.30.51.12}}
  shard-3:
    <<: *shard
    volumes: [shard-3:/data]
    networks: {cluster: {ipv4_address: 172.30.51.13}}

  cluster-create:
    profiles: [cluster]
    image: redis:8
    command: [sh, /create-cluster.sh, "172.30.51.11:6379", "172.30.51.12:6379", "172.30.51.13:6379"]
    volumes: [./deploy/create-cluster.sh:/create-cluster.sh:ro]
    networks: [cluster]
    depends_on:
      shard-1: {condition: service_healthy}
      shard-2: {condition: service_healthy}
      shard-3: {condition: service_healthy}

  cluster-load:
    profiles: [cluster]
    build: .
    command: [load, /demo/graph, --once]
    environment: *cluster
    networks: [cluster]
    depends_on: {cluster-create: {condition: service_completed_successfully}}

  cluster-server-1:
    <<: *cluster-server
    ports: ["127.0.0.1:50061:50051"]
  cluster-server-2:
    <<: *cluster-server
    ports: ["127.0.0.1:50062:50051"]

networks:
  cluster:
    ipam: {config: [{subnet: 172.30.51.0/24, ip_range: 172.30.51.128/25}]}

volumes: {graph: , models: , shard-1: , shard-2: , shard-3: }
