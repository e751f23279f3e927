# MODEL=HuggingFaceTB/SmolLM2-135M-Instruct docker compose -f docker/compose.cuda.yaml up
# docs/deploy.md has the other variables.
services:
  vllm:
    image: vllm-nano:cuda
    build:
      context: ..
      dockerfile: docker/Dockerfile.cuda
      args:
        TAG: ${TAG:-v0.36.0}
    command: vllm serve "${MODEL:?Set MODEL to a hub name, or to /models/NAME}" --quantization nano_int8 ${FLAGS:-}
    environment: [HF_TOKEN, VLLM_API_KEY]
    ports:
      - ${LISTEN:-127.0.0.1:8000}:8000
    shm_size: 4g
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${GPU:-0}"]
              capabilities: [gpu]
    volumes:
      - ${MODELS:-models}:/models:ro
      - cache:/root/.cache
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
      interval: 30s
      timeout: 10s
      start_period: 15m
    restart: unless-stopped

volumes:
  cache:
  models:
