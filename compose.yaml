# One daemon on SQLite:
#   docker compose up -d
#   docker compose exec daemon wake-daemon status

services:
  daemon:
    build: .
    restart: unless-stopped
    init: true # reaps what a command leaves behind
    stop_grace_period: 20s
    ports: ["127.0.0.1:8377:8377"]
    volumes: ["data:/data"]
    extra_hosts: ["host.docker.internal:host-gateway"] # for webhook receivers on the host
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  data:
