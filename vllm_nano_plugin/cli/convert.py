from typing import Annotated

import typer

from .common import Copy, Out, Overwrite, Revision
from .inspect import print_summary


def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A folder, an overlay's zip or a hub name.")],
    out: Out,
    revision: Revision = None,
    base: Annotated[str | None, typer.Option(help="An overlay's base model, in place of the one it names.")] = None,
    base_revision: Annotated[str | None, typer.Option(help="The base model's revision on the hub.")] = None,
    quantize_rest: Annotated[
        bool, typer.Option("--quantize-rest", help="Also round the remaining float modules to int8.")
    ] = False,
    copy: Copy = None,
    overwrite: Overwrite = False,
) -> None:
    """Make a Nano checkpoint of an overlay, or of an int8 compressed-tensors or msModelSlim model."""
    from ..quantize.convert import convert_checkpoint

    print_summary(
        convert_checkpoint(
            source,
            out,
            revision=revision,
            base=base,
            base_revision=base_revision,
            quantize_rest=quantize_rest,
            copy=copy or (),
            overwrite=overwrite,
            progress=True,
        )
    )
