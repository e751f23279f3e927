# MODEL=/path/to/qwen3-nano docker compose -f docker/compose.yaml up
# For one A2 card. docs/ascend.md lists what the other chips need.
services:
  vllm:
    image: vllm-nano:ascend
    build:
      context: ..
      dockerfile: docker/Dockerfile.ascend
      args:
        TAG: ${TAG:-v0.35.0rc1}
    command: [vllm, serve, /model, --quantization, nano_int8, --served-model-name, "${NAME:-nano}"]
    environment: [HF_TOKEN, VLLM_API_KEY]
    ports:
      - ${LISTEN:-127.0.0.1:8000}:8000
    shm_size: 1g
    devices:
      - /dev/davinci${NPU:-0}
      - /dev/davinci_manager
      - /dev/devmm_svm
      - /dev/hisi_hdc
    volumes:
      - ${MODEL:?Set MODEL to the absolute path of a checkpoint}:/model:ro
      - cache:/root/.cache
      - /usr/local/dcmi:/usr/local/dcmi:ro
      - /usr/local/bin/npu-smi:/usr/local/bin/npu-smi:ro
      - /usr/local/Ascend/driver/lib64:/usr/local/Ascend/driver/lib64:ro
      - /usr/local/Ascend/driver/version.info:/usr/local/Ascend/driver/version.info:ro
      - /etc/ascend_install.info:/etc/ascend_install.info:ro
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
      interval: 30s
      timeout: 10s
      start_period: 15m
    restart: unless-stopped

volumes:
  cache:
