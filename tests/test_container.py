import os
import subprocess
from pathlib import Path

import pytest

ENTRY_POINT = Path(__file__).parents[1] / "docker/ascend-entrypoint.sh"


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
