# It needs four secrets in .env. docs/operations.md has the line that makes them.
name: flatness

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-broker: &broker redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0

x-worker: &worker
  <<: *service
  build: .
  init: true
  command: [worker, --device, cpu]
  environment:
    FLATNESS_SERVER: http://server:8000
    FLATNESS_BROKER: *broker
    FLATNESS_TOKEN: ${FLATNESS_WORKER_TOKEN:?set it in .env}
    FLATNESS_HEARTBEAT_FILE: /tmp/heartbeat
  volumes: [cache:/cache]
  depends_on:
    server: {condition: service_healthy}
  healthcheck:
    test: [CMD-SHELL, 'test -n "$$(find "$$FLATNESS_HEARTBEAT_FILE" -mmin -1)"']
    start_period: 60s

services:
  server:
    <<: *service
    build: .
    init: true
    command: [serve, --host, 0.0.0.0, --workers, "0"]
    environment:
      FLATNESS_DATABASE: postgresql://flatness:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/flatness
      FLATNESS_BROKER: *broker
      FLATNESS_TOKEN: ${FLATNESS_TOKEN:?set it in .env}
      FLATNESS_WORKER_TOKEN: ${FLATNESS_WORKER_TOKEN:?set it in .env}
    ports: ["${FLATNESS_LISTEN:-127.0.0.1:8000}:8000"]
    volumes: [files:/data]
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 10s
      start_period: 30s

  worker: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    command: [worker, --device, "cuda:0"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  postgres:
    <<: *service
    image: postgres:17
    user: postgres
    environment:
      POSTGRES_USER: flatness
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, flatness]
      interval: 5s

  # It carries only wake-ups, so it keeps nothing on disk.
  redis:
    <<: *service
    image: redis:7
    user: redis
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s

volumes:
  cache:
  database:
  files:
