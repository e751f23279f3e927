"""A tiny Qwen3-VL with its processor, and pictures for it."""

import numpy as np
import transformers
from PIL import Image
from tokenizers import AddedToken

from .families import family_model, saved
from .models import with_tokenizer

_MARKERS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_FIRST_MARKER = 259  # after the byte tokenizer's own
IMAGE_TOKENS = [_FIRST_MARKER, _FIRST_MARKER + 1, _FIRST_MARKER + 2]
SEEING = {"limit_mm_per_prompt": {"image": 1, "video": 0}, "skip_mm_profiling": True}


def saved_image_reader(path):
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    markers = {name: _FIRST_MARKER + number for number, name in enumerate(names)}
    model = family_model("qwen3_vl", vocab_size=320, **markers)
    saved(model, path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(with_tokenizer(path))
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in _MARKERS], True)
    sizes = {"patch_size": 16, "size": {"shortest_edge": 32 * 32, "longest_edge": 96 * 96}}
    images, videos = transformers.Qwen2VLImageProcessor(**sizes), transformers.Qwen3VLVideoProcessor(**sizes)
    transformers.Qwen3VLProcessor(images, tokenizer, videos).save_pretrained(path)
    return model, path


def picture(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(64, 64, 3), dtype=np.uint8)
    return Image.fromarray(pixels)
