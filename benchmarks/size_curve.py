"""Size against KL on SmolLM2: python benchmarks/size_curve.py WIKITEXT_FILE SCRATCH

The first 4,096 tokens are scored, and the second half of the file calibrates. Only weights are rounded:
every contender runs in transformers with float32 activations.
"""

import sys
from pathlib import Path

import gguf
import torch
from llama_cpp import gguf_model, tensor_names
from models import MODELS, float_model

from vllm_nano_plugin import load_model, quantize_checkpoint
from vllm_nano_plugin.checkpoint.reader import Checkpoint
from vllm_nano_plugin.checkpoint.stored import StoredModule
from vllm_nano_plugin.corpus.samples import read_samples
from vllm_nano_plugin.corpus.tokens import load_tokenizer, model_windows
from vllm_nano_plugin.numerics.rows import quantize_rows

text, scratch = map(Path, sys.argv[1:3])
source = Checkpoint(float_model(MODELS[0], scratch))
lines = text.read_text().splitlines()
(scratch / "calibration.txt").write_text("\n".join(lines[len(lines) // 2 :]))
rows = list(model_windows(source, load_tokenizer(source.folder), read_samples(text), 4096))
model = load_model(source.folder)
expected = [model(row[None, :-1]).logits[0].log_softmax(-1) for row in rows]
weights = sum(parameter.numel() for parameter in model.parameters())


def report(label: str, size: int, tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        model.get_parameter(name).copy_(tensor)
    actual = (model(row[None, :-1]).logits[0].log_softmax(-1) for row in rows)
    kl = torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in zip(expected, actual, strict=True)]).mean()
    print(f"{label}: {size / 1e6:.1f} MB, {8 * size / weights:.2f} bits, KL {kl:.4f}", flush=True)


def original_rule(size: int) -> dict[str, torch.Tensor]:
    """In every linear, the same share of rows, those of largest root mean square, stays at 8 bits; the rest get 4."""
    tensors = {name: source.tensors.read(name).float() for name in source.names}
    linears = [tensor for name, tensor in tensors.items() if name.endswith("_proj.weight")]
    count = sum(map(torch.numel, linears))
    share = 2 * (size - (weights - count) - 10 * sum(map(len, linears))) / count - 1
    for weight in linears:
        protected = weight.square().mean(1).argsort(descending=True).argsort() < share * len(weight)
        weight.copy_(torch.where(protected[:, None], *(quantize_rows(weight, bits).dequantize() for bits in (8, 4))))
    table = tensors["model.embed_tokens.weight"]
    table.copy_(quantize_rows(table).dequantize())
    return tensors


for bits in (None, 7.25, 6.5):
    out = scratch / f"smol-{bits or 8}"
    if not out.exists():
        quantize_checkpoint(source.folder, out, bits=bits, calibration=scratch / "calibration.txt")
    fitted = Checkpoint(out)
    modules = {name: value for name, value in fitted.entries() if isinstance(value, StoredModule)}
    report(f"--bits {bits}", fitted.tensors.nbytes, {f"{n}.weight": m.rows().dequantize() for n, m in modules.items()})
    report("the original rule", fitted.tensors.nbytes, original_rule(fitted.tensors.nbytes if bits else 2 * weights))

for kind in ("Q8_0", "Q6_K", "Q5_K_M"):
    stored = {t.name: t for t in gguf.GGUFReader(gguf_model(source.folder, kind, scratch / MODELS[0])).tensors}
    decoded = {name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for name, t in stored.items()}
    size = sum(tensor.n_bytes for tensor in stored.values())
    report(f"llama.cpp {kind}", size, {ours: decoded[theirs] for ours, theirs in tensor_names(source).items()})
