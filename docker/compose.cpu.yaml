# MODEL=HuggingFaceTB/SmolLM2-135M-Instruct docker compose -f docker/compose.cpu.yaml up
# docs/deploy.md has the other variables.
services:
  vllm:
    image: vllm-nano:cpu
    build:
      context: ..
      dockerfile: docker/Dockerfile.cpu
      args:
        TAG: ${TAG:-v0.36.0}
    command: vllm serve "${MODEL:?Set MODEL to a hub name, or to /models/NAME}" --quantization nano_int8 ${FLAGS:---gpu-memory-utilization 0.5}
    environment: [HF_TOKEN, VLLM_API_KEY]
    ports:
      - ${LISTEN:-127.0.0.1:8000}:8000
    shm_size: 4g
    # Lets vLLM bind its threads and its memory.
    cap_add: [SYS_NICE]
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
