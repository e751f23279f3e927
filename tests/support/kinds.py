"""Encoders, speech models and audio towers: tiny ones with their processors, and their own sweep."""

import numpy as np
import torch
import transformers
from tokenizers import AddedToken

from vllm_nano_plugin import export_checkpoint, load_model, quantize_checkpoint

from .engine import engine, model_of, score
from .families import float_share
from .models import IDS, logprobs, mean_kl, with_tokenizer
from .sweep import LOSSLESS_KL, WRONG_KL, Sweep, Untried, Wrong
from .tiny import tiny_of_type

ENCODERS = ["bert", "roberta", "xlm-roberta", "modernbert"]
WITH_AUDIO_TOWERS = ["qwen2_audio", "voxtral", "granite_speech", "qwen2_5_omni"]
KINDS = [*ENCODERS, "whisper", *WITH_AUDIO_TOWERS]
SOUND = np.random.default_rng(0).normal(0, 0.1, 16000).astype(np.float32)
_DECODED = [1, *IDS[0].tolist()]  # vLLM would add that first token itself
EMBEDDING = {"runner": "pooling", "convert": "embed", "skip_tokenizer_init": False}
LISTENING = {"skip_tokenizer_init": False, "max_num_batched_tokens": 2048, "skip_mm_profiling": True}
LISTENING |= {"kv_cache_memory_bytes": 64 << 20, "limit_mm_per_prompt": {"audio": 1}}


def with_audio_processor(path, config):
    tokenizer = transformers.AutoTokenizer.from_pretrained(with_tokenizer(path))
    if config.model_type == "whisper":
        tokenizer = transformers.WhisperTokenizer(tokenizer.get_vocab(), [])
        tokenizer.add_tokens(["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"], True)
        processor = transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer)
    else:
        markers = ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]
        tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in markers], True)
        processor = transformers.Qwen2AudioProcessor(transformers.WhisperFeatureExtractor(feature_size=128), tokenizer)
    processor.save_pretrained(path)
    return processor


def first_states(model):
    """What vLLM takes for an encoder's embedding, unless its files say otherwise."""
    return model.base_model(IDS).last_hidden_state[:, 0]


def served_embeddings(llm):
    outputs = llm.embed([{"prompt_token_ids": row} for row in IDS.tolist()], use_tqdm=False)
    return torch.tensor([output.outputs.embedding for output in outputs])


def next_token(llm, prompt):
    from vllm import SamplingParams

    (output,) = llm.generate(prompt, SamplingParams(max_tokens=1, logprobs=-1, detokenize=False), use_tqdm=False)
    (told,) = output.outputs[0].logprobs
    return torch.tensor([[[told[token].logprob for token in range(len(told))]]])


class KindSweep(Sweep):
    """A model's result is its embeddings or its log-probabilities, and its error 1 - cosine or the KL."""

    def __init__(self, model_type, scratch, report=lambda **facts: None):
        self.home, self.report, self.cells, self._type = scratch, report, {}, model_type
        self._hears = model_type in ("whisper", "qwen2_audio")  # for the others, no processor is made
        marker = {"audio_token_index": 259} if model_type == "qwen2_audio" else {}
        model = tiny_of_type(model_type, vocab_size=320, **marker)
        model.save_pretrained(scratch / "float")
        self._processor = with_audio_processor(scratch / "float", model.config) if self._hears else None
        if not self._hears:
            with_tokenizer(scratch / "float")
        self._limit, self._class = 0.001 if model_type in ENCODERS else WRONG_KL, type(model)
        self.exact = self._result(model)

    @torch.no_grad()
    def _result(self, model):
        if self._type in ENCODERS:
            return first_states(model)
        if self._type == "whisper":
            features = self._processor.feature_extractor(SOUND, sampling_rate=16000, return_tensors="pt")
            return model(**features, decoder_input_ids=torch.tensor([_DECODED])).logits[:, -1:].log_softmax(-1)
        if self._hears:
            inputs = self._processor(text=self._text, audio=SOUND, sampling_rate=16000, return_tensors="pt")
            return model(**inputs).logits[:, -1:].log_softmax(-1)
        return logprobs(getattr(model, "thinker", model))

    _text = "<|audio_bos|><|AUDIO|><|audio_eos|>What?"

    def _require(self, expected, actual, limit):
        is_encoder = self._type in ENCODERS
        error = float(1 - torch.cosine_similarity(expected, actual).min()) if is_encoder else mean_kl(expected, actual)
        if not error < limit:
            raise Wrong(f"an error of {error:.2g}")
        return error

    def _quantize(self):
        summary = quantize_checkpoint(self.home / "float", self.home / "default").output
        self._rounded = self._result(load_model(self.home / "default"))
        if summary.kinds["int8_linear"].weights < summary.weights / 3:
            raise Wrong("most of it stays float")
        return self._require(self.exact, self._rounded, self._limit)

    def _export_as_float(self):
        export_checkpoint(self.home / "default", self.home / "export", format="float")
        load = transformers.PreTrainedModel.from_pretrained.__func__  # an Omni model's own wants its speakers' file
        exported = load(self._class, self.home / "export", dtype=torch.float32)
        return self._require(self._rounded, self._result(exported), LOSSLESS_KL)

    def _served(self, name, **arguments):
        if self._type in ENCODERS:
            with engine(self.home / name, pooler_config=self._first_token(), **EMBEDDING | arguments) as llm:
                self._require_int8(llm)
                return served_embeddings(llm)
        if not self._hears:
            with engine(self.home / name, language_model_only=True, **arguments) as llm:
                return score(llm)
        heard = {"multi_modal_data": {"audio": (SOUND, 16000)}}
        prompt = {"prompt": self._text} | heard
        if self._type == "whisper":
            prompt = {"encoder_prompt": {"prompt": ""} | heard, "decoder_prompt": {"prompt_token_ids": _DECODED}}
        with engine(self.home / name, **LISTENING | arguments) as llm:
            self._require_int8(llm)
            return next_token(llm, prompt)

    @staticmethod
    def _first_token():
        from vllm.config import PoolerConfig

        return PoolerConfig(pooling_type="CLS")

    @staticmethod
    def _require_int8(llm):
        if hasattr(model_of(llm).load_weights, "plan") and (share := float_share(llm)) > 0.05:
            raise Wrong(f"{share:.0%} of it is served in float")

    def _serve(self, name, **arguments):
        return self._require(self.exact, self._served(name, **arguments), self._limit)

    def _serve_float(self):
        try:
            return self._serve("float")
        except Exception as error:
            raise Untried(f"{type(error).__name__}: {error}") from error

    def quantize_by_default(self):
        if self.cell("default", self._quantize):
            self.cell("float export, in transformers", self._export_as_float)

    def serve_checkpoints(self):
        self.cell("default, served", self._serve, "default")
        self.cell("16-bit, rounded on load", self._serve, "float", quantization="nano_int8")
        needs = {"skip_tokenizer_init": False} if self._type in ENCODERS else {"language_model_only": True}
        self.cell("the planned line", self._start_plan, "float", **LISTENING if self._hears else needs)
        for device in ("cuda", "ascend") if self._type in ENCODERS or self._hears else ():
            self.cell(f"default, as on {device}", self._serve, "default", nano={"as_device": device})

    def run(self):
        self.quantize_by_default()
        if self._type in ENCODERS or self.start_stock_engine():  # stock vLLM does not embed with a masked LM
            self.serve_checkpoints()
        return self
