import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ..errors import OptionError
from .common import Activations, AsJson, KvCacheDtype, Policy, TextField, print_json, print_table


def evaluate(
    reference: Annotated[str, typer.Argument(metavar="REFERENCE", help="The float model: a folder or a hub name.")],
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="The model to judge.")],
    text: Annotated[Path, typer.Option(metavar="FILE", help="Text or records that calibration did not see.")],
    text_field: TextField = None,
    revision: Annotated[
        str | None, typer.Option(help="The reference's revision on the hub. [default: the candidate's source]")
    ] = None,
    candidate_revision: Annotated[str | None, typer.Option(help="The candidate's revision on the hub.")] = None,
    max_tokens: Annotated[int, typer.Option(min=0, help="How much of the text is scored; 0 for all.")] = 16384,
    engine: Annotated[
        bool, typer.Option("--engine", help="Run the candidate in vLLM, which quantizes a float one as it loads.")
    ] = False,
    as_device: Annotated[
        Literal["ascend", "cuda"] | None,
        typer.Option(case_sensitive=False, help="Run it in vLLM here, with that device's scheme and arithmetic."),
    ] = None,
    activations: Activations = None,
    policy: Policy = None,
    kv_cache_dtype: KvCacheDtype = "auto",
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"] | None,
        typer.Option(help="The engine's dtype. [default: float32 for a CPU, else the model's]"),
    ] = None,
    device: Annotated[str, typer.Option(help="Where transformers runs.")] = "cpu",
    max_kl: Annotated[float | None, typer.Option(min=0, help="Fail if the mean KL is higher.")] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Also write a page.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what quantizing cost: perplexity, KL divergence, agreement and size."""
    from ..checkpoint.write.staging import staged_file
    from ..evaluate.job import evaluate_checkpoint
    from ..evaluate.report import render_page, summary_rows

    given = {"activations": activations, "policy": policy, "as_device": as_device}
    options = {name: value for name, value in given.items() if value}
    engine = engine or as_device is not None
    if (options or dtype or kv_cache_dtype != "auto") and not engine:
        raise OptionError(
            "--activations, --policy, --kv-cache-dtype and --dtype are settings of the engine. Add --engine."
        )
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise OptionError(f"--report: {report} is replaced by a web page, so its name must end in .html.")
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))
        page = stack.enter_context(staged_file(report, [reference, candidate, text])) if report else None
        start = _engine_starter(options, dtype or ("auto" if as_device else None), kv_cache_dtype) if engine else None
        result = evaluate_checkpoint(
            reference,
            candidate,
            text,
            revision=revision,
            candidate_revision=candidate_revision,
            text_field=text_field,
            max_tokens=max_tokens or None,
            outputs=[report] if report else [],
            start_candidate=start,
            device=device,
            progress=True,
        )
        if page:
            page.write_text(render_page(result), encoding="utf-8")
    if as_json:
        print_json(result)
    else:
        print_table(["", f"{candidate} against {reference}"], summary_rows(result))
    if max_kl is not None and not result.kl_mean <= max_kl:
        print(f"error: the mean KL, {result.kl_mean:.5f}, is above --max-kl {max_kl}.", file=sys.stderr)
        raise typer.Exit(1)


def _engine_starter(options: dict[str, Any], dtype: str | None, kv_cache_dtype: str) -> Callable[[str, int], Any]:
    from ..checkpoint.format.schema import QUANT_METHOD
    from ..serving.offline.engine import EngineScorer

    settings: dict[str, Any] = {"dtype": dtype, "kv_cache_dtype": kv_cache_dtype, "hf_overrides": {"nano": options}}
    return partial(EngineScorer, quantization=QUANT_METHOD, **settings)
