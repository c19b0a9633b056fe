# The server on 127.0.0.1:50051, and its traces at http://localhost:16686.
#
#   export QUEUELLM_SERVER_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker/compose.yaml up --build
name: queuellm

services:
  queuellm:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      QUEUELLM_MODEL: ${QUEUELLM_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}
      QUEUELLM_DRAFT: ${QUEUELLM_DRAFT:-}
      QUEUELLM_MEMORY: ${QUEUELLM_MEMORY:-1GiB}
      QUEUELLM_SERVER_TOKEN: ${QUEUELLM_SERVER_TOKEN:?choose the token that callers must send}
      QUEUELLM_LOG_FORMAT: json
      HF_TOKEN:
      # Jaeger takes traces and no metrics.
      OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4317
    ports:
      - 127.0.0.1:50051:50051
    volumes:
      - data:/data
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Longer than server.drain_seconds, with time to flush traces.
    stop_grace_period: 45s
    restart: on-failure:3
    depends_on: [jaeger]

  jaeger:
    image: jaegertracing/jaeger:2.10.0
    ports:
      - 127.0.0.1:16686:16686

volumes:
  data:
