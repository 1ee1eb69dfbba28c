# docker compose -f configs/docker/compose.yaml up --build
services:
  vllm:
    build:
      context: ../..
      args:
        VLLM_TAG: ${VLLM_TAG:-v0.36.0}
    command: ["--model", "Qwen/Qwen3-0.6B"]
    environment:
      HF_TOKEN:
      VLLM_API_KEY:
      VGUARD_ADMIN: 0.0.0.0:8081
      VGUARD_STATE_DIR: /var/lib/vguard
    ports:
      - "8000:8000"
      - "127.0.0.1:8081:8081"
    volumes:
      - cache:/root/.cache
      - state:/var/lib/vguard
    # Docker's 64 MiB is too small for more than one GPU.
    shm_size: 8gb
    # Longer than vguard's --stop-timeout.
    stop_grace_period: 40s
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  cache:
  state:
