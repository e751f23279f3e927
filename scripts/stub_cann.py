"""Lets the real torch_npu be imported on a machine without CANN, for the contract tests.

Each CANN library that it links to is replaced by one whose functions all report an error.
"""

import os
import re
import subprocess
import sysconfig
from importlib.metadata import version
from pathlib import Path

RETURN_TEXT = ("aclrtGetSocName", "aclGetRecentErrMsg")  # an integer in their place is dereferenced

packages = Path(sysconfig.get_path("purelib"))
(extension,) = (packages / "torch_npu").glob("_C*.so")
environment = os.environ | {"LD_LIBRARY_PATH": str(packages / "torch" / "lib")}
report = subprocess.run(
    ["ldd", "-r", extension], env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
).stdout
symbols = sorted(set(re.findall(r"undefined symbol: (?!_?Py)(\w+)", report)))
source = "".join(
    f'const char* {name}() {{ return "Ascend910B1"; }}\n' if name in RETURN_TEXT else f"int {name}() {{ return 1; }}\n"
    for name in symbols
)
for library in set(re.findall(r"(\S+) => not found", report)):
    target = packages / "torch_npu" / "lib" / library  # on the extension's own search path
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", target], input=source, text=True, check=True)

# PyPI's torchvision is built for CUDA. Beside the CPU build of torch, it lacks the operators that this file describes.
if version("torch").endswith("+cpu"):
    registrations = packages / "torchvision" / "_meta_registrations.py"
    registrations.unlink()  # it is a hard link into uv's cache, which other environments share
    registrations.touch()
