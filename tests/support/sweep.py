"""Takes a tiny model of one family through every command, and each result through each runtime that reads it.

Each such step is a *cell*. Its outcome is RIGHT, or begins with REFUSED, UNTRIED, WRONG or FAILED.
"""

import re
import traceback
import warnings
from contextlib import contextmanager
from importlib.util import find_spec
from unittest.mock import patch

import torch
from transformers.quantizers import auto

from vllm_nano_plugin import NanoError, convert_checkpoint, export_checkpoint, load_model, quantize_checkpoint
from vllm_nano_plugin.checkpoint.read.reader import Checkpoint
from vllm_nano_plugin.progress import Progress
from vllm_nano_plugin.reference.streamed import streamed_model

from .engine import engine, score
from .experts import as_fp8, round_experts
from .families import engine_settings_for, float_share
from .folders import contents, counted_bits
from .models import Folder, logprobs, mean_kl, round_rows, with_tokenizer
from .plan import planned, started, streams_with_room
from .tiny import tiny_of_type, with_loud_experts

RIGHT, REFUSED, UNTRIED, WRONG, FAILED = "right", "refused", "untried", "WRONG", "FAILED"
WRONG_KL, FITTED_WRONG_KL, LOSSLESS_KL, STOCK_KL = 0.02, 0.1, 1e-5, 0.004
_IS_ASCEND = find_spec("vllm_ascend") is not None
_TEXT = "The pilot read the tide tables twice, then told the crew 7 ways in which the harbour had changed.\n" * 8


class Wrong(Exception):
    pass


_PLANNED = ("kv_cache_memory_bytes", "max_model_len", "max_num_batched_tokens", "max_num_seqs")


class Untried(Exception):
    """The runtime cannot do this here, whatever the files hold."""


def require_close(expected, actual, limit):
    kl = mean_kl(expected, actual)
    if not kl < limit:
        raise Wrong(f"KL {kl:.2g}")
    return kl


@contextmanager
def without_our_import():
    with patch.dict(auto.AUTO_QUANTIZER_MAPPING), patch.dict(auto.AUTO_QUANTIZATION_CONFIG_MAPPING):
        del auto.AUTO_QUANTIZER_MAPPING["nano_int8"], auto.AUTO_QUANTIZATION_CONFIG_MAPPING["nano_int8"]
        yield


def _is_published_in_fp8(name, weight):
    """Every matrix of a decoder layer, but for routers and convolutions, which are narrow."""
    is_in_decoder = re.search(r"\.\d+\.", name) and not re.search("vis|audio|emb|bias", name)
    return is_in_decoder and name.endswith(("weight", "_proj")) and weight.ndim > 1 and min(weight.shape[-2:]) >= 32


def _on_the_grid(mixture):
    """With weights that int8 rows hold exactly, so that rounding sends no token to another expert."""
    for parameter in mixture.parameters():
        if parameter.ndim == 2:
            q, scale = round_rows(parameter)
            parameter.copy_(q * scale.float()[:, None])
    return round_experts(mixture)


def _with_halved_codes(folder):
    """vLLM's own int8 kernel saturates on larger ones, where the processor lacks VNNI."""
    for name, q in folder.tensors.items():
        if name.endswith(".q"):
            q.copy_((q / 2).trunc())
            folder.tensors[name.removesuffix("q") + "scale"].mul_(2)
    return folder


def _as_it_is_served(folder):
    """Only the streamed model rounds inputs with the stored scales."""
    checkpoint = Checkpoint(folder)
    return logprobs(streamed_model(checkpoint) if checkpoint.manifest.has_static_scales else load_model(folder))


class Sweep:
    def __init__(self, model_type, scratch, report=lambda **facts: None, **overrides):
        """`report` is told of each cell before it starts too, so that a crash is blamed on the right one."""
        self.home, self.report, self.cells = scratch, report, {}
        self.expected = {}  # the log-probabilities of each folder that was made
        self._model = tiny_of_type(model_type, vocab_size=320, **overrides)
        saved = self._as_published("saved")
        saved.tensors = {name: t.bfloat16() if t.is_floating_point() else t for name, t in saved.tensors.items()}
        # The 16-bit source is what the FP8 one stands for, so that both must give the same bytes.
        for name, folder in zip(("FP8", "16-bit"), as_fp8(saved, [64, 64], _is_published_in_fp8), strict=True):
            with_tokenizer(folder.save(scratch / name))
        (scratch / "text.txt").write_text(_TEXT)
        self.expected["16-bit"] = self.exact = self._in_transformers("16-bit")
        self.has_experts = False

    def _as_published(self, name):
        self._model.save_pretrained(self.home / name)
        folder = Folder.read(self.home / name)
        if self._model.config.model_type == "qwen3_vl_moe":  # the one layout that transformers does not restore
            folder.tensors |= {name: stack.mT for name, stack in folder.tensors.items() if ".experts." in name}
        return folder

    def _in_transformers(self, name, is_cast=False):
        attention = self._model.config._attn_implementation
        if getattr(self._model.config.get_text_config(), "attn_logit_softcapping", None):
            attention = "eager"
        options = {"dtype": torch.float32, "attn_implementation": attention}
        model = type(self._model).from_pretrained(self.home / name, **options)
        return logprobs(torch.nn.Module.float(model) if is_cast else model)

    def cell(self, name, step, *arguments, **options):
        """Returns whether it was right."""
        self.report(cell=name, outcome=f"{FAILED}: it crashed, or did not end")
        try:
            with warnings.catch_warnings(), patch.object(Progress, "track", autospec=True) as track:
                warnings.simplefilter("ignore")
                track.side_effect = lambda progress, items, *_: iter(items)
                figure = step(*arguments, **options)
            outcome = RIGHT
        except Exception as error:
            traceback.print_exc()
            kinds = {Wrong: WRONG, Untried: UNTRIED}
            is_refusal = isinstance(error, NanoError) and not track.called  # every long step shows its progress
            kind = REFUSED if is_refusal else kinds.get(type(error), f"{FAILED}: {type(error).__name__}")
            figure, outcome = None, f"{kind}: {str(error).replace(str(self.home), '')}"[:400]
        self.cells[name] = outcome
        self.report(cell=name, outcome=outcome, **({} if figure is None else {"figure": figure}))
        return outcome == RIGHT

    @property
    def faults(self):
        return {name: outcome for name, outcome in self.cells.items() if outcome.startswith((WRONG, FAILED))}

    # The commands, and transformers.

    def quantize_by_default(self):
        if self.cell("default", self._quantize, "default", WRONG_KL):
            self.cell("default, from FP8", self._quantize_fp8, "default")
            self.cell("default, in transformers", self._open_with_our_import)
            self.cell("default, without our import", self._raises_without_our_import, "default")

    def quantize_otherwise(self):
        calibration = {"calibration": self.home / "text.txt", "calibration_tokens": 256}
        recipes = {
            "calibrated": (WRONG_KL, calibration),
            "static": (WRONG_KL, {"static_scales": True, "calibration_tokens": 256, "max_kl": FITTED_WRONG_KL}),
            "rotated": (WRONG_KL, {"rows": "rotated"}),
            "plain": (WRONG_KL, {"rows": "plain"}),
            "fitted": (FITTED_WRONG_KL, calibration | {"bits": self._fitted_bits}),
        }
        for name, (limit, options) in recipes.items():
            if self.cell(name, self._quantize, name, limit, **options):
                self.cell(f"{name}, from FP8", self._quantize_fp8, name, **options)
        if self.has_experts:
            self.cell("strong experts", self._quantize_loud_experts)
            self.cell("only experts, without our import", self._quantize_only_experts)

    def _quantize(self, name, limit, **options):
        summary = quantize_checkpoint(self.home / "16-bit", self.home / name, **options).output
        if name == "default":
            int8_share = 1 - summary.kinds["float"].weights / summary.weights if "float" in summary.kinds else 1
            self._fitted_bits = counted_bits(self.home / name) - 0.6 * int8_share
            self.has_experts = "expert_linear" in summary.kinds
            self.report(experts=self.has_experts, is_measured=summary.origin.held_out is not None)
        self.expected[name] = _as_it_is_served(self.home / name)
        return require_close(self.exact, logprobs(load_model(self.home / name)), limit)

    def _quantize_fp8(self, name, **options):
        quantize_checkpoint(self.home / "FP8", self.home / f"{name} from FP8", **options)
        first, second = (contents(self.home / folder)["model.safetensors"] for folder in (name, f"{name} from FP8"))
        if first != second:
            raise Wrong("the weights differ from those made of the 16-bit source")

    def _open_with_our_import(self):
        type(self._model).from_pretrained(self.home / "default", dtype=torch.float32).save_pretrained(
            self.home / "again"
        )
        self._raises_without_our_import("again")
        require_close(self.expected["default"], logprobs(load_model(self.home / "again")), LOSSLESS_KL)
        require_close(self.expected["default"], self._in_transformers("default"), LOSSLESS_KL)

    def _raises_without_our_import(self, name):
        try:
            with without_our_import():
                type(self._model).from_pretrained(self.home / name)
        except RuntimeError:
            return
        raise Wrong(f"{name} opens, with random weights")

    def _quantize_loud_experts(self):
        _on_the_grid(with_loud_experts(self._model))
        self._as_published("saved loud").save(self.home / "loud")
        quantize_checkpoint(self.home / "loud", self.home / "strong experts")
        self.expected["strong experts"] = logprobs(load_model(self.home / "strong experts"))
        return require_close(self._in_transformers("loud"), self.expected["strong experts"], LOSSLESS_KL)

    def _quantize_only_experts(self):
        matrices = Checkpoint(self.home / "default").manifest.architecture.matrices
        others = [name for name, matrix in matrices.items() if matrix.role != "expert"]
        quantize_checkpoint(self.home / "16-bit", self.home / "only experts", exclude=others)
        self._raises_without_our_import("only experts")
        load_model(self.home / "only experts").save_pretrained(self.home / "only experts again")
        self._raises_without_our_import("only experts again")
        expected, actual = (logprobs(load_model(self.home / name)) for name in ("only experts", "only experts again"))
        require_close(expected, actual, LOSSLESS_KL)

    def export(self):
        """A mixture is exported with strong experts, or their loss would not show; and with float ones, for a CPU."""
        sources = {"": "strong experts" if "strong experts" in self.expected else "default", " of static": "static"}
        if self.has_experts:
            quantize_checkpoint(self.home / "16-bit", self.home / "float experts", exclude=["experts"])
            sources[" of float experts"] = "float experts"
        for ending, source in sources.items():
            if not (self.home / source).exists():
                continue
            halved = _with_halved_codes(Folder.read(self.home / source)).save(self.home / f"halved {source}")
            expected = _as_it_is_served(halved)
            for format in ("float", "compressed-tensors", "ascend") if not ending else ("compressed-tensors",):
                name = f"{format} export{ending}"
                if not self.cell(name, self._export, halved, name, format):
                    continue
                self.expected[name] = expected
                if format != "ascend":
                    self.cell(f"{name}, in transformers", self._open_export, name)
                if format != "float":
                    self.cell(f"{name}, converted back", self._convert_back, name)

    def _export(self, source, name, format):
        export_checkpoint(source, self.home / name, format=format)

    def _open_export(self, name):
        try:
            actual = self._in_transformers(name, is_cast=True)  # it leaves renamed tensors as they are stored
        except Exception as error:
            if name.startswith("float"):
                raise
            raise Untried(f"transformers raises {type(error).__name__}: {error}") from error
        return require_close(self.expected[name], actual, LOSSLESS_KL if name.startswith("float") else self._w8a8_limit)

    @property
    def _w8a8_limit(self):
        """Rounded activations send some tokens to other experts."""
        return FITTED_WRONG_KL if self.has_experts else 2 * WRONG_KL

    def _convert_back(self, name):
        convert_checkpoint(self.home / name, self.home / f"{name} back")
        export_checkpoint(self.home / f"{name} back", self.home / f"{name} in float", format="float")
        back = logprobs(load_model(self.home / f"{name} back"))
        require_close(back, self._in_transformers(f"{name} in float"), LOSSLESS_KL)
        return require_close(self.expected[name], _as_it_is_served(self.home / f"{name} back"), WRONG_KL)

    # The engines. They come last, since vLLM's Transformers back end changes transformers' classes.

    def start_stock_engine(self):
        return self.cell("16-bit, in stock vLLM", self._serve_float)

    def serve_checkpoints(self):
        for name in ("default", "calibrated", "static", "rotated", "plain", "fitted", "strong experts"):
            if name in self.expected:
                has_scales = name == "static" and Checkpoint(self.home / name).manifest.has_static_scales
                options = {"nano": {"activations": "static"}} if has_scales else {}
                self.cell(f"{name}, served", self._serve, name, name, WRONG_KL, **options)
        for source in ("16-bit", "FP8"):
            self.cell(f"{source}, rounded on load", self._serve, source, "16-bit", WRONG_KL, quantization="nano_int8")
        if not _IS_ASCEND:
            self.cell("the planned line", self._start_plan, "16-bit", **engine_settings_for(self._model.config))

    def _start_plan(self, name, **arguments):
        """vLLM must find room for the streams that were planned, and keep a cache only if one was."""
        fit = planned(self.home / name, "--streams", 3, "--device", "cpu")
        if fit is None:
            raise Untried("`inspect` makes no plan")
        arguments = {key: value for key, value in arguments.items() if key not in _PLANNED}
        with started(self.home / name, fit, **arguments) as llm:
            room = streams_with_room(llm)
        if (room is None) != (fit["setups"][1]["cache_bytes"] == 0) or (room or 3) < 3:
            raise Wrong(f"vLLM has room for {room} of 3 streams")

    def serve_exports(self):
        for name in [name for name in self.expected if "export" in name]:
            format = name.partition(" ")[0]
            if format == "float" and not _IS_ASCEND:
                is_in_16_bits = "dtype" in engine_settings_for(self._model.config)  # which rounds activations too
                limit = self._w8a8_limit if is_in_16_bits else WRONG_KL
                self.cell(f"{name}, in stock vLLM", self._serve, name, name, limit)
            elif format != "float" and (_IS_ASCEND or format != "ascend"):
                self.cell(f"{name}, in stock vLLM", self._serve_int8_export, name, format)

    def _serve_float(self):
        try:
            self._stock = self._served("16-bit")
        except Exception as error:
            raise Untried(f"{type(error).__name__}: {error}") from error
        return mean_kl(self.exact, self._stock)

    def _serve(self, folder, like, limit, **arguments):
        if mean_kl(self.exact, self._stock) < (WRONG_KL / 2 if _IS_ASCEND else STOCK_KL):
            return require_close(self.expected[like], self._served(folder, **arguments), limit)
        # Where stock vLLM itself differs from transformers, we must still agree with it.
        if self.has_experts and ("strong" in like or like.endswith("export")):
            self._served(folder, **arguments)
            raise Untried("it loads, but stock vLLM differs from transformers")
        limit += 3 * mean_kl(self.exact, self.expected[like])
        return require_close(self._stock, self._served(folder, **arguments), limit)

    def _serve_int8_export(self, name, format):
        has_int8_experts = self.has_experts and not name.endswith("float experts")
        if has_int8_experts and not _IS_ASCEND:
            raise Untried("on a CPU without AMX, vLLM has no kernel for int8 experts")
        if name.endswith("static") and _IS_ASCEND:
            raise Untried("vllm-ascend has no static offsets in this format, as the command says")
        try:
            return self._serve(name, name, self._w8a8_limit, quantization=format)
        except Exception as error:
            if "tests/ascend/operators.py" not in traceback.format_exc(-1):
                raise
            raise Untried("it loads, but a stand-in refuses the vendor's own call") from error

    def _served(self, name, **arguments):
        if _IS_ASCEND:
            from ..ascend import stack

            with stack.loaded(self.home / name, **{"quantization": None} | arguments) as model:
                return stack.score(model)
        with engine(self.home / name, **engine_settings_for(self._model.config) | arguments) as llm:
            if name == "default":
                self.report(float_share=float_share(llm))
            return score(llm)

    def run(self):
        self.quantize_by_default()
        if "default" in self.expected:
            self.quantize_otherwise()
            self.export()
            if self.start_stock_engine():
                self.serve_checkpoints()
                self.serve_exports()
        return self
