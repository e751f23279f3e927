from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import OptionError
from .common import Activations, AsJson, Revision, TextField, print_json, print_table

if TYPE_CHECKING:
    from ..bench.drafting import DraftReport
    from ..bench.speed import SpeedReport


def bench(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Nano checkpoint or a float model.")],
    revision: Revision = None,
    batch: Annotated[
        list[int] | None, typer.Option(min=1, max=1024, help="A batch size for decoding; repeatable. [default: 1, 16]")
    ] = None,
    prefill: Annotated[int, typer.Option(min=1, help="The length of the timed prompt.")] = 512,
    rounds: Annotated[int, typer.Option(min=1, help="How often each measurement is taken.")] = 3,
    draft: Annotated[
        str | None, typer.Option(metavar="DIR", help="Measure this head instead; the options above then have no part.")
    ] = None,
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help="Prompts that the head never saw.")] = None,
    text_field: TextField = None,
    num_prompts: Annotated[int, typer.Option(min=1, help="How many of them are answered.")] = 12,
    max_draft_length: Annotated[int, typer.Option(min=1, max=8, help="Each length up to this is tried.")] = 3,
    activations: Activations = None,
    enforce_eager: Annotated[
        bool, typer.Option("--enforce-eager", help="Skip compilation, which takes minutes on a CPU.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Measure a model's speed on this machine, against vLLM in 16 bits, or with and without drafting."""
    from ..bench.speed import measure_speed
    from ..bench.workloads import Decode, Prefill, Workload

    options = {"activations": activations or "auto"}
    if bool(draft) != bool(prompts):
        raise OptionError("--draft and --prompts go together: acceptance depends on the text.")
    if draft and batch:
        raise OptionError("--draft measures one stream, on the prompts. Leave --batch out.")
    if draft and prompts:
        from ..bench.drafting import measure_drafting
        from ..corpus.samples import TextFile

        text = TextFile(prompts, text_field)
        lengths = range(1, max_draft_length + 1)
        found = measure_drafting(
            model, draft, text, num_prompts, lengths, options, revision, enforce_eager=enforce_eager
        )
        (print_json if as_json else _print_drafting)(found)
        return
    workloads: list[Workload] = [*map(Decode, sorted(set(batch or (1, 16)))), Prefill(prefill)]
    report = measure_speed(model, workloads, rounds, options, revision, enforce_eager=enforce_eager)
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


def _print_drafting(report: "DraftReport") -> None:
    print_table(
        ["", "tokens a second: median (range)", "speed-up", "accepted, by position"],
        (
            [row.name, str(row.tokens_a_second), f"{row.speedup:.2f}x", ", ".join(f"{a:.1%}" for a in row.acceptance)]
            for row in report.results
        ),
    )
    length = report.recommended_length
    print(f'Recommended: "num_speculative_tokens": {length}' if length else "This head does not pay here.")
