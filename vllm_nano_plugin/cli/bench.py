from typing import TYPE_CHECKING, Annotated

import typer

from .common import Activations, AsJson, print_json, print_table

if TYPE_CHECKING:
    from ..bench.speed import SpeedReport


def bench(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Nano checkpoint or a float model.")],
    batch: Annotated[
        list[int] | None, typer.Option(min=1, max=1024, help="A batch size for decoding; repeatable. [default: 1, 16]")
    ] = None,
    prefill: Annotated[int, typer.Option(min=1, help="The length of the timed prompt.")] = 512,
    rounds: Annotated[int, typer.Option(min=1, help="How often each measurement is taken.")] = 3,
    activations: Activations = None,
    enforce_eager: Annotated[
        bool, typer.Option("--enforce-eager", help="Skip compilation, which takes minutes on a CPU.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Measure a model's speed on this machine, against vLLM in 16 bits."""
    from ..bench.speed import measure_speed
    from ..bench.workloads import Decode, Prefill, Workload

    options = {"activations": activations or "auto"}
    workloads: list[Workload] = [*map(Decode, sorted(set(batch or (1, 16)))), Prefill(prefill)]
    report = measure_speed(model, workloads, rounds, options, enforce_eager=enforce_eager)
    (print_json if as_json else _print_speed)(report)


def _print_speed(report: "SpeedReport") -> None:
    from rich.filesize import decimal

    print_table(
        ["tokens a second: median (range)", "nano_int8", "float", "speed-up"],
        ([row.workload, str(row.nano_int8), str(row.baseline), f"{row.speedup:.2f}x"] for row in report.results),
    )
    for name, engine in report.engines.items():
        print(
            f"{name}: weights {decimal(engine.parameter_bytes)}, peak {decimal(engine.peak_bytes)}, "
            f"started in {engine.load_seconds:.0f} s" + "".join(f", kernel {kernel}" for kernel in engine.kernels)
        )
    if slower := [row.workload for row in report.results if row.speedup < 1]:
        print(f"int8 is slower than float here in: {'; '.join(slower)}.")
