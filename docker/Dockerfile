# From the repository's root: docker build -f docker/Dockerfile -t queuellm .

FROM rust:1.95-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked && install -s target/release/queuellm /queuellm

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /data queuellm \
    && install -d -o queuellm -g queuellm /data
COPY --from=build /queuellm /usr/local/bin/queuellm
USER 10001
# A published port reaches the container from beyond its loopback, so `serve` needs a token:
# QUEUELLM_SERVER_TOKEN or QUEUELLM_SERVER_TOKEN_FILE.
ENV HF_HOME=/data/huggingface \
    QUEUELLM_STATE_DIR=/data/state \
    QUEUELLM_SERVER_LISTEN=0.0.0.0:50051
VOLUME /data
EXPOSE 50051
ENTRYPOINT ["queuellm"]
CMD ["serve"]
