"""The real `vllm serve`, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

BIN = Path(sys.executable).parent


@contextmanager
def serving(model, log, *flags):
    """Yields the server's URL and its process."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [BIN / "vllm", "serve", model, "--host", "127.0.0.1", "--port", str(port), "--enforce-eager"]
    command += [
        "--max-model-len",
        "256",
        "--kv-cache-memory-bytes",
        str(1 << 29),
        "--gpu-memory-utilization",
        "0.1",
    ]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, *flags], stdout=output, stderr=output, env=environment, start_new_session=True
        )
    try:
        url = f"http://127.0.0.1:{port}"
        while not _is_up(url):
            assert process.poll() is None, log.read_text()[-4000:]
            time.sleep(0.5)
        yield url, process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_up(url):
    try:
        with urlopen(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
