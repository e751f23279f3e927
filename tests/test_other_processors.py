"""Processors that are not at hand: Arm under qemu, AMX through a twin in plain C, and servers with many cores."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from vllm_nano_plugin.kernels import native
from vllm_nano_plugin.kernels.cpu import AmxKernel, SdotKernel
from vllm_nano_plugin.kernels.selection import CPU_KERNELS

ROOT = Path(__file__).parents[1]
SOURCES, PROGRAMS = ROOT / "vllm_nano_plugin/kernels/csrc", ROOT / "tests/native"
ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


def build(folder, *arguments, compiler="g++"):
    """With the flags of the package's own build."""
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())
    flags = project["tool"]["setuptools"]["ext-modules"][0]["extra-compile-args"]
    subprocess.run([compiler, *flags, "-Wno-psabi", f"-I{SOURCES}", *arguments, "-o", folder / "program"], check=True)
    return folder / "program"


def lines_of(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()


@pytest.fixture(scope="module")
def grid_here(tmp_path_factory):
    return build(tmp_path_factory.mktemp("grid"), "-O1", PROGRAMS / "grid.cpp", native.library()._name)


@pytest.fixture(scope="module")
def expected(grid_here):
    """From the kernel that test_kernels.py holds against float64."""
    lines = lines_of(grid_here, CPU_KERNELS[-1].isa)
    assert len(set(lines)) > 700
    return lines


@pytest.mark.parametrize("kernel", CPU_KERNELS, ids=lambda kernel: kernel.name)
def test_every_instruction_set_of_this_processor_gives_the_same_bytes(kernel, grid_here, expected):
    if reason := native.why_unusable(kernel.isa):
        pytest.skip(reason)
    assert lines_of(grid_here, kernel.isa) == expected


def test_arm_gives_the_same_bytes(expected, tmp_path):
    if not (shutil.which(ARM_COMPILER) and shutil.which(ARM_EMULATOR)):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    program = build(tmp_path, "-static", PROGRAMS / "grid.cpp", *SOURCES.glob("*.cpp"), compiler=ARM_COMPILER)
    assert lines_of(ARM_EMULATOR, "-cpu", "neoverse-n1", program, SdotKernel.isa) == expected
    assert lines_of(ARM_EMULATOR, "-cpu", "cortex-a72", program, SdotKernel.isa) == ["unsupported"]


def test_amx_gives_the_same_bytes(expected, tmp_path):
    shared = [SOURCES / name for name in ("api.cpp", "attention.cpp", "experts.cpp", "pack.cpp")]
    halves = ["-mf16c"] if platform.machine() == "x86_64" else []
    program = build(tmp_path, "-O1", *halves, PROGRAMS / "grid.cpp", PROGRAMS / "plain_tiles.cpp", *shared)
    assert lines_of(program, AmxKernel.isa) == expected


def test_a_product_is_shared_evenly_between_many_threads(tmp_path):
    program = build(tmp_path, "-O1", PROGRAMS / "shares.cpp")
    for rows in (2048, 4096, 12288, 151936):  # Qwen3-1.7B's
        for tokens in (1, 16, 100, 512):
            for threads in (2, 32, 64, 128):
                work = list(map(int, lines_of(program, rows, tokens, threads)))
                assert len(work) == threads and sum(work) == rows // 16 * tokens
                assert max(work) <= 1.35 * sum(work) / threads
