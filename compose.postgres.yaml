# Two daemons on one PostgreSQL. Either can stop, and the other takes over its webhooks:
#   export POSTGRES_PASSWORD=...
#   docker compose -f compose.postgres.yaml up -d
#   docker compose -f compose.postgres.yaml exec one wake-daemon status

x-password: &password ${POSTGRES_PASSWORD:?choose a password for the database}

x-daemon: &daemon
  build: .
  restart: unless-stopped
  init: true # reaps what a command leaves behind
  stop_grace_period: 20s
  depends_on:
    postgres: { condition: service_healthy }
  environment:
    WAKE_DAEMON_DB: postgresql://wake@postgres/wake
    PGPASSWORD: *password # apart from the URL, where it would have to be escaped
  extra_hosts: ["host.docker.internal:host-gateway"] # for webhook receivers on the host
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: wake
      POSTGRES_PASSWORD: *password
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP: while it sets itself up, the image runs a server that has only a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=wake]
      interval: 2s
      retries: 30

  # A command route belongs to the host that subscribed it, so the names must outlive the containers.
  one:
    <<: *daemon
    hostname: one
    ports: ["127.0.0.1:8377:8377"]
    volumes: ["one:/data"]

  two:
    <<: *daemon
    hostname: two
    ports: ["127.0.0.1:8378:8377"]
    volumes: ["two:/data"]

volumes:
  postgres:
  one:
  two:
