from typing import Annotated

import typer

from .common import Out, Overwrite
from .inspect import print_summary


def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help="An overlay: a folder, its zip or a hub name.")],
    out: Out,
    base: Annotated[str | None, typer.Option(help="The base model, in place of the one that it names.")] = None,
    quantize_rest: Annotated[
        bool, typer.Option("--quantize-rest", help="Also round the base's remaining modules to int8.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Turn an overlay into an ordinary Nano checkpoint, rounding nothing unless asked."""
    from ..quantize.convert import convert_checkpoint

    print_summary(
        convert_checkpoint(source, out, base=base, quantize_rest=quantize_rest, overwrite=overwrite, progress=True)
    )
