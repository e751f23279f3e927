"""Nobody may read an output who could not read what it was made from, or what it replaces."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path


def narrow_mode(path: Path, originals: Iterable[Path]) -> None:
    """Take from the group and from others every right that one of the `originals` withholds."""
    mode = before = stat.S_IMODE(path.stat().st_mode)
    for original in filter(os.path.exists, originals):
        mode &= original.stat().st_mode | ~(stat.S_IRWXG | stat.S_IRWXO)
    if mode != before:  # some file systems have no modes to set
        path.chmod(mode)
