import json

import pytest
import torch

from vllm_nano_plugin import CheckpointError, OptionError, TextError, load_model, quantize_checkpoint
from vllm_nano_plugin.corpus import samples
from vllm_nano_plugin.corpus.samples import read_samples

from .support.models import Folder, assert_close, logprobs, tiny_model, with_tokenizer

LINES = ["Première ligne, with a comma.", "第二行", "Третья строка"]
CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]

ALPACA = {"instruction": "Why?", "input": "", "output": "Because.", "text": "Instruction: Why? Response: Because."}


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "\n".join(LINES), LINES),
        ("a.jsonl", jsonl({"text": line} for line in LINES), LINES),
        ("a.txt", jsonl({" Text": line, "id": 1} for line in LINES), LINES),
        ("a.json", json.dumps(LINES), LINES),
        ("a.JSON", json.dumps([{"content": line} for line in LINES], indent=2), LINES),
        ("a.jsonl", jsonl([{"messages": CHAT}]), [CHAT]),
        ("a.jsonl", jsonl([CHAT, CHAT]), [CHAT, CHAT]),
        ("a.jsonl", jsonl([{"question": "Why?", "answer": "Because."}]), [CHAT]),
        ("a.jsonl", jsonl([{"conversations": [{"from": "human", "value": "Why?"}]}]), [CHAT[:1]]),
        ("a.txt", "[1] A footnote.\n{{Infobox}}", ["[1] A footnote.", "{{Infobox}}"]),
        ("a.txt", json.dumps(LINES), LINES),
        ("a.jl", '{ "text": "a" }\n{ "text": "b" }', ["a", "b"]),
        ("jq.txt", "\n".join(json.dumps({"text": line}, indent=2) for line in LINES), LINES),
        ("a.jsonl", json.dumps([{"text": line} for line in LINES]), LINES),
        ("a.json", json.dumps({"version": 1, "data": LINES}, indent=2), LINES),
        ("a.json", json.dumps({"messages": CHAT}, indent=2), [CHAT]),
        ("a.json", json.dumps([CHAT, CHAT], indent=2), [CHAT, CHAT]),
        ("mail.json", json.dumps([{"from": "sales", "body": line} for line in LINES]), LINES),
        ("alpaca.jsonl", jsonl([ALPACA]), [CHAT]),
        ("passage.jsonl", jsonl([ALPACA | {"text": "A passage."}]), ["A passage."]),
        ("trl.jsonl", jsonl([{"prompt": CHAT[:1], "completion": CHAT[1:]}]), [CHAT]),
        ("a.jsonl", jsonl([{"question": "Why?", "answer": 0}]), [[CHAT[0], CHAT[1] | {"content": "0"}]]),
        ("a.jsonl", jsonl([[{"role": "user", "content": [{"type": "text", "text": "Why?"}]}]]), [CHAT[:1]]),
        (
            "tools.jsonl",
            jsonl([[CHAT[0], CHAT[1] | {"content": None, "tool_calls": [{"id": "a"}]}]]),
            [[CHAT[0], CHAT[1] | {"content": '[{"id": "a"}]'}]],
        ),
    ],
)
@pytest.mark.parametrize("saved_on_windows", [False, True])
def test_files_as_people_save_them(name, text, expected, saved_on_windows, tmp_path):
    text = "\ufeff\r\n" + text.replace("\n", "\r\n \r\n") if saved_on_windows else text
    (tmp_path / name).write_bytes(text.encode())
    assert list(read_samples(tmp_path / name)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n\n", "holds no text"),
        (b'{"text": "a"}\n\n{"text": "b\n', "line 3 is not valid JSON"),
        (b'\n[\n{"text": "a"}\n{"text": "b"}]', "line 4 is not valid JSON"),
        (b'{\n"text": "a"}\n{\n"label": 3}', "line 3.*label"),
        (b'["a", 3]', "item 2"),
        (b'{"label": 3}', "line 1.*label"),
        (b'{"text": 3}', "expected text"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'{"text": ' + b"[" * 100_000, "nested too deeply"),
        ("text".encode("utf-16"), "UTF-8"),
        ("text".encode("utf-16-le"), "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(content, message, tmp_path):
    (tmp_path / "text.jsonl").write_bytes(content)
    with pytest.raises(TextError, match=f"text.jsonl.*{message}"):
        list(read_samples(tmp_path / "text.jsonl"))


def test_a_list_on_one_line_has_the_limit_of_a_document(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "MAX_LINE_CHARACTERS", 20)
    (tmp_path / "text.json").write_text(json.dumps(LINES))
    assert list(read_samples(tmp_path / "text.json")) == LINES
    monkeypatch.setattr(samples, "MAX_JSON_CHARACTERS", 40)
    with pytest.raises(TextError, match="40 characters"):
        list(read_samples(tmp_path / "text.json"))


@pytest.mark.parametrize(("name", "message"), [("a.CSV", "tables are not read"), ("a.jsonl.gz", "Unpack it")])
def test_other_kinds_of_file_are_named_as_such(name, message, tmp_path):
    (tmp_path / name).write_text("text")
    with pytest.raises(TextError, match=message):
        list(read_samples(tmp_path / name))


def test_calibration_states_its_memory_and_warns_of_too_little_text(tmp_path, capsys):
    source = with_tokenizer(Folder.of(tiny_model()).save(tmp_path / "float"))
    (tmp_path / "text.txt").write_text("Five words are too few.")
    quantize_checkpoint(source, tmp_path / "nano", calibration=tmp_path / "text.txt", progress=True)
    said = capsys.readouterr().err
    assert "text.txt has only 24 tokens" in said and said.index("Calibration needs") < said.index("Calibrating")


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama"])
@pytest.mark.parametrize("activations", ["static", "dynamic"])
def test_smoothing_keeps_the_function_and_the_shared_tensors(family, activations, tmp_path):
    biases = {"attention_bias": True, "mlp_bias": True} if family == "llama" else {}
    model = tiny_model(family, num_attention_heads=4, num_key_value_heads=2, **biases)
    for layer in model.model.layers:
        layer.input_layernorm.weight[3] *= 8
        layer.self_attn.v_proj.weight[[1, 40]] *= 8
        layer.mlp.up_proj.weight[7] *= 8
    source = with_tokenizer(Folder.of(model).save(tmp_path / "float"))
    quantize_checkpoint(source, tmp_path / "plain")
    quantize_checkpoint(source, tmp_path / "smooth", activations=activations, calibration_tokens=512)
    assert_close(logprobs(load_model(tmp_path / "smooth")), logprobs(model), 0.6, 0.04)

    plain, smooth = Folder.read(tmp_path / "plain"), Folder.read(tmp_path / "smooth")
    changed = {name for name, tensor in plain.tensors.items() if not torch.equal(tensor, smooth.tensors[name])}
    assert all(".layers." in name for name in changed)
    assert {f"model.layers.0.{name}" for name in ("self_attn.o_proj.q", "input_layernorm.weight")} <= changed
    assert plain.config["quantization_config"] == {"quant_method": "nano_int8", "format_version": 1}
    assert smooth.config["quantization_config"] == {"quant_method": "nano_int8", "format_version": 2, "smoothed": True}
    with_scales = [name for name, spec in smooth.config["nanollm_modules"].items() if "input_scale" in spec]
    assert len(with_scales) == (10 if activations == "static" else 0)


def test_attention_is_causal_whatever_the_config_asks_for(tmp_path):
    folder = Folder.of(tiny_model())
    for name in ("sdpa", "eager"):
        folder.config["attn_implementation"] = name
        source = with_tokenizer(folder.save(tmp_path / name))
        quantize_checkpoint(source, tmp_path / f"{name}-nano", activations="static", calibration_tokens=100)
    assert len({path.read_bytes() for path in tmp_path.glob("*-nano/model.safetensors")}) == 1


def test_faults_are_found_before_anything_is_written(tmp_path):
    source = Folder.of(tiny_model()).save(tmp_path / "float")
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        quantize_checkpoint(source, tmp_path / "out", activations="static")
    with pytest.raises(TextError, match=r"absent\.txt"):
        quantize_checkpoint(with_tokenizer(source), tmp_path / "out", activations="static", calibration="absent.txt")
    with pytest.raises(OptionError, match="static or dynamic"):
        quantize_checkpoint(source, tmp_path / "out", activations="statik")
    assert [path.name for path in tmp_path.iterdir()] == ["float"]
