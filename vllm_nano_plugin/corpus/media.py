"""A user's images and recordings."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint.io.files import PathLike, user_path
from ..errors import TextError

SAMPLE_RATE, CLIP_SECONDS = 16000, 30  # what Whisper hears at once
MAX_FILES = 10_000
IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")
AUDIO_ENDINGS = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff")


def media_files(given: Sequence[PathLike], endings: Sequence[str]) -> list[Path]:
    """Each is a file, or a folder that stands for its visible files with these endings."""
    found: list[Path] = []
    for path in map(user_path, given):
        inside = [file for file in path.glob("[!.]*") if file.suffix.lower() in endings and file.is_file()]
        if not (inside or path.is_file()):
            raise TextError(f"{path}: give a file, or a folder with files that end in {', '.join(endings)}.")
        found += sorted(inside) or [path]
    if len(found) > MAX_FILES:
        raise TextError(f"{given[0]}: there are over {MAX_FILES:,} files. Give a sample of them.")
    return found


def read_image(path: Path) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise TextError(f"{path}: not an image that can be read ({error}). Save it as PNG or JPEG.") from error


def read_clips(path: Path) -> Iterator[np.ndarray]:
    """A recording in one channel, in pieces that the model hears whole."""
    import soundfile
    import soxr

    try:
        with soundfile.SoundFile(path) as file:
            if not file.frames:
                raise TextError(f"{path}: the recording is empty. Leave it out.")
            for block in file.blocks(CLIP_SECONDS * file.samplerate, dtype="float32", always_2d=True):
                yield soxr.resample(block.mean(axis=1), file.samplerate, SAMPLE_RATE)
    except soundfile.SoundFileError as error:
        raise TextError(f"{path}: not a recording that can be read ({error}). Save it as WAV or FLAC.") from error
