# Three nodes behind HAProxy, on three NATS servers and PostgreSQL. On one machine it shows how the
# parts fit, and survives the loss of any container but PostgreSQL's; docs/cluster.md has the rest.
#
#   export CLUSTER_PASSWORD=$(openssl rand -hex 16)
#   docker compose -f packaging/cluster/docker-compose.yml up -d

x-node: &node
  image: weirgate
  restart: unless-stopped
  depends_on: [postgres, nats1, nats2, nats3]
  environment:
    WEIRGATE_HOSTNAME: ${WEIRGATE_HOSTNAME:-localhost}
    WEIRGATE_CLUSTER_POSTGRES: postgres://weirgate:${CLUSTER_PASSWORD:?set it to letters and digits}@postgres/weirgate
    WEIRGATE_CLUSTER_NATS: nats://weirgate:p${CLUSTER_PASSWORD}@nats1,nats://nats2,nats://nats3
    # HAProxy publishes the admin port on this machine's loopback only.
    WEIRGATE_ADMIN_CLEARTEXT: "true"
    WEIRGATE_PROXY_PROTOCOL_FROM: 0.0.0.0/0
  stop_grace_period: 30s
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-nats: &nats
  image: ${NATS_IMAGE:-nats:2.11}
  restart: unless-stopped
  environment:
    # It starts with a letter, or NATS would read it as a number.
    NATS_PASSWORD: p${CLUSTER_PASSWORD}

services:
  node1:
    <<: *node
    build:
      context: ../..
      args:
        BUILDER: ${BUILDER:-rust:1-bookworm}
        PROFILE: ${PROFILE:-release}
    volumes: ["node1:/data"]
  node2:
    <<: *node
    volumes: ["node2:/data"]
  node3:
    <<: *node
    volumes: ["node3:/data"]

  nats1:
    <<: *nats
    command: --name nats1 --config /etc/nats/${NATS_CONFIG:-nats-synced.conf}
    volumes: ["nats1:/data", "./nats:/etc/nats:ro"]
  nats2:
    <<: *nats
    command: --name nats2 --config /etc/nats/${NATS_CONFIG:-nats-synced.conf}
    volumes: ["nats2:/data", "./nats:/etc/nats:ro"]
  nats3:
    <<: *nats
    command: --name nats3 --config /etc/nats/${NATS_CONFIG:-nats-synced.conf}
    volumes: ["nats3:/data", "./nats:/etc/nats:ro"]

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:17}
    restart: unless-stopped
    environment:
      POSTGRES_USER: weirgate
      POSTGRES_PASSWORD: ${CLUSTER_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]

  haproxy:
    image: ${HAPROXY_IMAGE:-haproxy:3.0}
    restart: unless-stopped
    depends_on: [node1, node2, node3]
    ports:
      - "8883:8883"
      - "8443:8443"
      - "127.0.0.1:8080:8080"
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]

volumes:
  node1:
  node2:
  node3:
  nats1:
  nats2:
  nats3:
  postgres:
