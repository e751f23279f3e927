"""Size against KL, ours beside llama.cpp's. The text's start is scored, and its second half calibrates both."""

import argparse
import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from judge import Judge
from llama_cpp import SETTINGS, LlamaCpp, gguf_model, rounded_weights, weight_bytes
from models import HUB_MODELS, float_model, nano_model

from vllm_nano_plugin import inspect_checkpoint, load_model, quantize_checkpoint
from vllm_nano_plugin.bench.process import MeasuredEngine
from vllm_nano_plugin.bench.rounds import take_turns
from vllm_nano_plugin.bench.workloads import Decode, Prefill, engine_size
from vllm_nano_plugin.checkpoint.read.reader import Checkpoint
from vllm_nano_plugin.corpus.samples import TextFile
from vllm_nano_plugin.corpus.tokens import load_tokenizer
from vllm_nano_plugin.numerics.products import Linear
from vllm_nano_plugin.progress import Progress
from vllm_nano_plugin.quantize.calibration.text import split_text

OURS, THEIRS = "nano_int8", "llama.cpp with an importance matrix"


class Curve:
    def __init__(self, name: str, text: Path, scratch: Path, tokens: int) -> None:
        self.name, self.scratch, self.tokens = name, scratch, tokens
        self.source = Checkpoint(float_model(name, scratch))
        self.judge = Judge(self.source, text, scratch / f"{name}-logits.safetensors")
        lines, self.calibration = text.read_text().splitlines(), scratch / "calibration.txt"
        if not self.calibration.exists():
            self.calibration.write_text("\n".join(lines[len(lines) // 2 :]))
        self.weights = inspect_checkpoint(nano_model(name, scratch)).weights

    def ours(self, bits: float) -> Path:
        out = self.scratch / f"{self.name}-{bits}-bits"
        if not out.exists():
            text = {"calibration": self.calibration, "calibration_tokens": self.tokens}
            quantize_checkpoint(self.source.folder, out, bits=bits, progress=True, **text)
        return out

    def theirs(self, kind: str) -> Path:
        """Calibrated on the very passages that ours is."""
        windows = split_text(self.source, TextFile(self.calibration, None), self.tokens).windows
        passages = self.scratch / "passages.txt"
        passages.write_text("".join(load_tokenizer(self.source.folder).batch_decode(windows)))
        return gguf_model(self.source.folder, kind, self.scratch / f"{self.name}-important", passages)

    def our_point(self, bits: float) -> dict:
        path = self.ours(bits)
        return self._point(OURS, f"--bits {bits}", Checkpoint(path).tensors.nbytes, self.judge.kl_in_engine(path))

    def their_point(self, kind: str) -> dict:
        """In transformers, so that only its weights' rounding counts."""
        path, network = self.theirs(kind), load_model(self.source.folder)
        for name, tensor in rounded_weights(self.source, path):
            network.get_parameter(name).copy_(tensor)
        for module in network.modules():
            if isinstance(module, torch.nn.Linear):
                module.__class__ = Linear  # the same product, but quicker
        return self._point(
            THEIRS, kind, weight_bytes(path), self.judge.kl(lambda row: network(row[None, :-1]).logits[0])
        )

    def _point(self, maker: str, label: str, size: int, kl: float) -> dict:
        point = {"maker": maker, "label": label, "bytes": size, "bits": 8 * size / self.weights, "kl": kl}
        print(json.dumps(point), flush=True)
        return point

    def time(self, widths: list[float], kinds: list[str], rounds: int) -> None:
        workloads = [Decode(1, 16), Prefill(512)]
        models = {"int8": nano_model(self.name, self.scratch)} | {f"--bits {b}": self.ours(b) for b in widths}
        runners = {
            f"{kind}, {setting}": LlamaCpp(self.theirs(kind), flags)
            for kind in kinds
            for setting, flags in SETTINGS.items()
        }
        with ExitStack() as stack:
            for label, path in models.items():
                engine = MeasuredEngine(str(path), enforce_eager=True, **engine_size(workloads))
                runners[label] = stack.enter_context(engine)
            trials = {(w.name, label): partial(runner.run, w) for w in workloads for label, runner in runners.items()}
            for (workload, label), rate in take_turns(trials, rounds, Progress(True)).items():
                print(f"{workload}, {label}: {rate} tokens a second")


def draw(points: list[dict], title: str, path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "nano", "font.family": "sans-serif", "font.size": 10})
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for maker, colour in ((OURS, "#2f6fb5"), (THEIRS, "#7d8796")):
        own = sorted((point for point in points if point["maker"] == maker), key=lambda point: point["bits"])
        axes.plot([point["bits"] for point in own], [point["kl"] for point in own], "o-", color=colour, label=maker)
        for point in own:
            place = point["bits"], point["kl"]
            axes.annotate(point["label"], place, (5, 4), textcoords="offset points", color=colour, fontsize=8)
    axes.set(title=title, xlabel="bits a weight", ylabel="mean KL, nats", yscale="log")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=HUB_MODELS)
    parser.add_argument("text", type=Path)
    parser.add_argument("scratch", type=Path, help="a folder for the models")
    parser.add_argument("--bits", nargs="*", type=float, default=[5.25, 6.5, 7.5])
    parser.add_argument("--kinds", nargs="*", default=["Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"])
    parser.add_argument("--calibration-tokens", type=int, default=16384)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--rounds", type=int, default=0, help="also time them, beside our int8")
    given = parser.parse_args()
    given.scratch.mkdir(exist_ok=True)
    curve = Curve(given.model, given.text, given.scratch, given.calibration_tokens)
    points = [*map(curve.their_point, given.kinds), *map(curve.our_point, given.bits)]
    if given.chart:
        draw(points, HUB_MODELS[given.model].partition("/")[2], given.chart)
    if given.rounds:
        curve.time(given.bits, given.kinds, given.rounds)
