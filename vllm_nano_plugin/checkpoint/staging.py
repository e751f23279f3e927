"""Output that appears whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from ..errors import OutputError
from .files import CONFIG, PathLike

_MODEL_SUBFOLDERS = ("additional_chat_templates", ".cache")


def check_target(out: PathLike, overwrite: bool, sources: Iterable[PathLike] = ()) -> Path:
    """The absolute path of `out`, if a model may be written there."""
    target = Path(out).expanduser().resolve()
    for source in sources:
        if Path(source).expanduser().resolve().is_relative_to(target):
            raise OutputError(f"{out}: the output would replace its own source, {source}. Choose another folder.")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        if not overwrite:
            raise OutputError(f"{out} already exists. Choose another folder, or pass --overwrite to replace it.")
        if not ((target / CONFIG).is_file() and any(target.glob("*.safetensors"))):
            raise OutputError(f"{out} is not a model folder, so it is not overwritten. Choose another folder.")
        if inner := [path.name for path in target.iterdir() if path.is_dir() and path.name not in _MODEL_SUBFOLDERS]:
            raise OutputError(f"{out} also holds the folder {inner[0]}, which would be lost. Move that out first.")
    if target.is_mount() or target == Path.cwd():
        raise OutputError(f"{out} is a mount point or the current folder, and cannot be replaced. Name a subfolder.")
    return target


@contextmanager
def staged_folder(out: PathLike, overwrite: bool, sources: Iterable[PathLike] = ()) -> Iterator[Path]:
    """Yield a folder beside `out` that takes its place if the block succeeds."""
    target = check_target(out, overwrite, sources)
    with _work_folder(target) as new:
        check_target(out, overwrite)  # a killed run's predecessor may have come back
        yield new
        _flush(new)
        if check_target(out, overwrite).exists():
            target.rename(new.with_name("old"))
        new.rename(target)


@contextmanager
def staged_file(out: PathLike) -> Iterator[Path]:
    """Yield a path that replaces `out` if the block succeeds. Its folder may be used for scratch files."""
    target = Path(out).expanduser().resolve()
    with _work_folder(target) as new:
        yield new / target.name
        _flush(new)
        (new / target.name).replace(target)


@contextmanager
def _work_folder(target: Path) -> Iterator[Path]:
    # The name is fixed, so that the next run clears up after one that was killed.
    work = target.with_name(f".{target.name}.partial")
    new, old = work / "new", work / "old"
    try:
        with locked_folder(work):
            try:
                _restore(old, target)
                for leftover in (new, old):
                    shutil.rmtree(leftover, ignore_errors=True)
                new.mkdir()
                yield new
            finally:
                _restore(old, target)
                shutil.rmtree(work, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise OutputError(f"{target} could not be written: {error}. Check the free space and permissions.") from error


def _restore(old: Path, target: Path) -> None:
    if old.exists() and not target.exists():
        old.rename(target)


@contextmanager
def locked_folder(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputError(f"{folder}: another run is writing this output. Wait for it to end.") from None
        yield folder
    finally:
        os.close(handle)


def _flush(folder: Path) -> None:
    """A rename can reach the disk before the data does."""
    for path in folder.rglob("*"):
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
