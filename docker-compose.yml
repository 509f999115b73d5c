# `make cluster` writes fresh secrets to .env and starts this. See docs/deployment.md.
name: jsnorm

x-storage: &storage
  JSNORM_DATABASE_URL: postgresql://jsnorm:${POSTGRES_PASSWORD:?run make cluster}@postgres:5432/jsnorm
  JSNORM_BROKER_URL: redis://:${REDIS_PASSWORD:?run make cluster}@redis:6379/0
  JSNORM_ARTIFACT_URL: ${JSNORM_ARTIFACT_URL:-/artifacts}
  JSNORM_OFFLINE:
  JSNORM_DOWNLOAD_MIRROR:
  JSNORM_CACHE_GB:
  JSNORM_ALLOW_PLUGINS:
  JSNORM_RUNS_PER_WORKER:
  JSNORM_LEASE_SECONDS:
  HF_ENDPOINT:
  HF_TOKEN:
  # Pretrained weights stay on the volume.
  HF_HOME: /state/cache/huggingface
  TORCH_HOME: /state/cache/torch
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_REGION:
  AWS_DEFAULT_REGION:
  AWS_ENDPOINT_URL:

x-jsnorm: &jsnorm
  build: .
  init: true
  restart: unless-stopped
  environment: *storage
  volumes: [artifacts:/artifacts, state:/state]
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  stop_grace_period: 20s
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-worker: &worker
  <<: *jsnorm
  healthcheck:
    test: [CMD, python, -m, jsnorm_worker.health]
    interval: 30s
    start_period: 60s

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: jsnorm
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make cluster}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      # Over TCP, which the image's first start opens only once the database is set up.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=jsnorm]
      interval: 5s
      retries: 12

  # Nothing in Redis needs to last: the API publishes again whatever it loses.
  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --port, "6379", --save, "", --requirepass, "${REDIS_PASSWORD:?run make cluster}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run make cluster}
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 5s
      retries: 12

  migrate:
    <<: *jsnorm
    command: [jsnorm, migrate]
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  api:
    <<: *jsnorm
    command: [jsnorm, serve, --host, 0.0.0.0, --port, "8000", --workers, "0"]
    environment:
      <<: *storage
      JSNORM_TOKEN: ${JSNORM_TOKEN:?run make cluster}
      JSNORM_READ_TOKEN: ${JSNORM_READ_TOKEN:-}
      JSNORM_ALLOWED_HOSTS: ${JSNORM_ALLOWED_HOSTS:-}
      JSNORM_BASE_PATH: ${JSNORM_BASE_PATH:-}
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8000/api/v1/health/ready', trust_env=False).raise_for_status()"]
      interval: 15s
      start_period: 30s

  worker:
    <<: *worker
    command: [jsnorm, worker, --device, cpu]

  # For each further GPU, repeat this service with its id.
  gpu-worker:
    <<: *worker
    profiles: [gpu]
    command: [jsnorm, worker, --device, cuda, --threads, "1"]
    deploy:
      replicas: ${WORKERS_PER_GPU:-1}
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

volumes:
  artifacts:
  database:
  state:
