import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

DOCKER = Path(__file__).parents[1] / "docker"
ENTRY_POINT = DOCKER / "ascend-entrypoint.sh"


def run_image(dockerfile, arguments, root):
    """What `docker run IMAGE ARGUMENTS` starts, with commands that only say how they were called."""
    text = (DOCKER / dockerfile).read_text()
    (name,) = json.loads(re.search(r"^ENTRYPOINT (.*)", text, re.MULTILINE)[1])
    source, target = re.search(r"^COPY --chmod=755 docker/(\S+) /usr/local/bin/(\S*)", text, re.MULTILINE).groups()
    assert name == (target or source)
    for command in ("vllm", "vllm-nano"):
        (root / command).write_text(f'#!/bin/sh\necho {command} "$@"\necho "$LD_LIBRARY_PATH"\n')
        (root / command).chmod(0o755)
    environment = os.environ | {"PATH": f"{root}:{os.environ['PATH']}", "NANO_IMAGE_ROOT": str(root)}
    return subprocess.check_output(["bash", DOCKER / source, *arguments], env=environment, text=True).splitlines()


@pytest.mark.parametrize("device", ["cpu", "cuda", "ascend"])
@pytest.mark.parametrize("command", ["vllm-nano doctor", "vllm serve /model"])
def test_every_image_runs_a_whole_command(device, command, tmp_path):
    started, libraries = run_image(f"Dockerfile.{device}", command.split(), tmp_path)
    assert started == command and ("/driver/lib64/common:" in libraries) == (device == "ascend")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_vllms_own_images_still_take_the_arguments_of_serve(device, tmp_path):
    assert run_image(f"Dockerfile.{device}", ["/model", "--port", "1"], tmp_path)[0] == "vllm serve /model --port 1"


@pytest.mark.parametrize("has_own_entry_point", [False, True])
def test_the_ascend_entry_point_runs_the_images_scripts_and_then_the_command(has_own_entry_point, tmp_path):
    scripts = {
        "Ascend/ascend-toolkit/set_env.sh": 'export STEPS="toolkit($1)"',
        "Ascend/cann-9.1.0/share/info/ascendnpu-ir/bin/set_env.sh": 'STEPS+=" compiler"',
        "Ascend/nnal/atb/set_env.sh": 'STEPS+=" atb($1)"',
    }
    if has_own_entry_point:
        scripts["bin/entrypoint.sh"] = 'STEPS+=" daemons"; exec "$@"'
    for name, text in scripts.items():
        path = tmp_path / "usr/local" / name
        path.parent.mkdir(parents=True)
        path.write_text(text)
    command = ["bash", ENTRY_POINT, "sh", "-c", 'echo "$STEPS: $0"', "two words"]
    output = subprocess.check_output(command, env=os.environ | {"NANO_IMAGE_ROOT": str(tmp_path)}, text=True)
    assert output == f"toolkit() compiler atb(--cxx_abi=1){' daemons' * has_own_entry_point}: two words\n"


@pytest.mark.parametrize("file", sorted(DOCKER.glob("compose*.yaml")), ids=lambda file: file.name)
def test_a_compose_file_builds_our_image_and_listens_on_loopback(file):
    (service,) = yaml.safe_load(file.read_text())["services"].values()
    default_tag = re.fullmatch(r"\$\{TAG:-(.*)\}", service["build"]["args"]["TAG"])[1]
    assert f"ARG TAG={default_tag}\n" in (DOCKER.parent / service["build"]["dockerfile"]).read_text()
    assert service["ports"] == ["${LISTEN:-127.0.0.1:8000}:8000"]
    assert {"HF_TOKEN", "VLLM_API_KEY"} <= set(service["environment"])
