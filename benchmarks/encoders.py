"""An embedder under nano_int8, in vLLM's float types and in ONNX Runtime. docs/encoders.md has the results."""

import argparse
import statistics
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from transformers import AutoModel, AutoTokenizer

from vllm_nano_plugin.bench.rounds import Rate, sample_in_turns
from vllm_nano_plugin.progress import Progress
from vllm_nano_plugin.serving.offline.engine_process import EngineProcess

TEXTS, TOKENS = 32, 128
OURS = "nano_int8"
ENGINES = {
    OURS: {"quantization": "nano_int8"},
    "vLLM fp32": {"dtype": "float32"},
    "vLLM bf16": {"dtype": "bfloat16"},
    "vLLM fp16": {"dtype": "float16"},
}
ONNX_MODES = {"ONNX Runtime int8": False, "ONNX Runtime int8, per channel": True}


class FirstStates(torch.nn.Module):
    """As vLLM pools a BERT."""

    def __init__(self, folder):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(folder, attn_implementation="eager", add_pooling_layer=False).eval()

    def forward(self, ids):
        return self.encoder(ids).last_hidden_state[:, 0]


def embed_in_vllm(rows, llm):
    outputs = llm.embed([{"prompt_token_ids": row} for row in rows], use_tqdm=False)
    return [output.outputs.embedding for output in outputs]


def in_onnx_runtime(reference, ids, scratch, per_channel):
    """Fused by its optimizer for transformers, and then quantized, as its documentation advises."""
    exported, fused, rounded = (scratch / f"encoder-{step}.onnx" for step in ("float", "fused", per_channel))
    if not fused.exists():
        torch.onnx.export(reference, (ids,), exported, input_names=["ids"], dynamo=False)
        config = reference.encoder.config
        optimize_model(str(exported), "bert", config.num_attention_heads, config.hidden_size).save_model_to_file(fused)
    float_type = {"DefaultTensorType": 1}
    quantize_dynamic(fused, rounded, per_channel=per_channel, weight_type=QuantType.QInt8, extra_options=float_type)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(rounded, options)
    return lambda: session.run(None, {"ids": ids.numpy()})[0]


def texts_a_second(embed):
    start = time.perf_counter()
    embed()
    return TEXTS / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("scratch", type=Path, help="a folder for copies of one model")
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--only", nargs="*", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--compiled", action="store_true", help="as `vllm serve` runs; it takes minutes to start")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    given.scratch.mkdir(exist_ok=True)

    folder = given.scratch / "encoder"  # saved bare, since stock vLLM does not embed with a masked LM
    for auto in (AutoModel, AutoTokenizer):
        auto.from_pretrained(given.model).save_pretrained(folder)
    passages = [line for line in given.text.read_text().splitlines() if len(line.split()) > TOKENS][:TEXTS]
    ids = AutoTokenizer.from_pretrained(folder)(
        passages, truncation=True, max_length=TOKENS, return_tensors="pt"
    ).input_ids
    reference = FirstStates(folder).requires_grad_(False)
    embedders = {name: in_onnx_runtime(reference, ids, given.scratch, mode) for name, mode in ONNX_MODES.items()}
    settings = {
        "runner": "pooling",
        "convert": "embed",
        "skip_tokenizer_init": False,
        "enforce_eager": not given.compiled,
    }
    settings |= {"tokens": TOKENS, "sequences": TEXTS, "max_num_batched_tokens": TEXTS * TOKENS}
    with ExitStack() as stack:
        for name in dict.fromkeys([OURS, *given.only]):
            engine = stack.enter_context(EngineProcess(str(folder), **settings | ENGINES[name]))
            embedders[name] = partial(engine.run, partial(embed_in_vllm, ids.tolist()))
        results = {name: torch.tensor(embed()) for name, embed in embedders.items()}  # this warms them up
        trials = {name: partial(texts_a_second, embed) for name, embed in embedders.items()}
        rates = sample_in_turns(trials, given.rounds, Progress(True), warm_up=False)
    expected = reference(ids)
    for name, samples in rates.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(rates[OURS], samples, strict=True))
        lowest = torch.cosine_similarity(expected, results[name].float()).min()
        print(f"{name}: {Rate.of(samples)} texts a second; our ratio {ratio:.2f}; lowest cosine {lowest:.5f}")


if __name__ == "__main__":
    main()
