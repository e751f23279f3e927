"""An output has all that its source had, a model card and a record of its origin."""

import json
import os

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import save_file
from typer.testing import CliRunner

from vllm_nano_plugin import (
    CheckpointError,
    OptionError,
    __version__,
    convert_checkpoint,
    export_checkpoint,
    inspect_checkpoint,
    quantize_checkpoint,
)
from vllm_nano_plugin.cli import app

from .support.folders import contents, with_files
from .support.models import Folder, tiny_model, with_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CARD = """---
license: llama3.2
base_model: acme/pretrained
tags: [chat]
model-index: [{name: chat, results: []}]
---
# Chat

Its own text, with a rule:

---
"""
COMES_ALONG = [
    "1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors", "LICENSE", "USE_POLICY.md",
    "figures/loss [1].png", "modeling.py", "modules.json", "original/params.json", "sparse_linear.pt",
]  # fmt: skip
LEFT_OUT = {
    "hidden": [".env", ".git/"],
    "training state": ["checkpoint-500/", "optimizer.pt", "runs/", "training_args.bin"],
    "other copies of the weights": [
        "model.Q4.gguf", "onnx/model.onnx", "original/consolidated.00.pth", "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ],
}  # fmt: skip
MADE = ["README.md", "config.json", "model.safetensors", "nano_origin.json"]


def cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.exception
    return result


@pytest.fixture
def source(tmp_path):
    folder = Folder.of(tiny_model()).save(tmp_path / "float")
    (folder / "README.md").write_text(CARD)
    left_out = [name + "file" * name.endswith("/") for names in LEFT_OUT.values() for name in names]
    return with_files(folder, COMES_ALONG + left_out)


@pytest.mark.parametrize("where", ["folder", "hub"])
def test_everything_comes_along_but_weights_training_state_and_hidden_files(where, source, hub, tmp_path):
    hub.publish("acme/chat", source)
    result = quantize_checkpoint(source if where == "folder" else "acme/chat", tmp_path / "nano")
    export_checkpoint(tmp_path / "nano", tmp_path / "exported", format="compressed-tensors")
    convert_checkpoint(tmp_path / "exported", tmp_path / "back")
    for out in ("nano", "exported", "back"):
        written = contents(tmp_path / out)
        assert sorted(written) == sorted(COMES_ALONG + MADE)
        assert all(written[name] == name.encode() for name in COMES_ALONG)
    assert result.left_out == LEFT_OUT
    assert not {"pytorch_model.bin", "optimizer.pt", "model.Q4.gguf"} & set(hub.downloads)


def test_the_summary_lists_what_was_left(source, tmp_path):
    printed = cli("quantize", source, tmp_path / "nano").stdout
    assert all(name in printed for names in LEFT_OUT.values() for name in names)


def test_links_and_odd_entries(tmp_path):
    source = Folder.of(tiny_model()).save(tmp_path / "float")
    with_files(tmp_path, [".ssh/key", ".cache/merges.txt"])
    for link, target in {"key.txt": "../.ssh/key", "merges.txt": "../.cache/merges.txt", "up": "..", "no": "x"}.items():
        (source / link).symlink_to(target)
    os.mkfifo(source / "pipe")
    for _ in range(2):  # an earlier output within the source is one more copy of the weights
        result = quantize_checkpoint(source, source / "nano", overwrite=True)
    assert sorted(contents(source / "nano")) == sorted([*MADE, "merges.txt"])
    assert result.left_out == {
        "hidden": ["key.txt"],
        "not files": ["no", "pipe", "up"],
        "other copies of the weights": ["nano/"],
    }


def test_other_tensors_come_along_but_are_not_listed_as_the_models(tmp_path):
    source = Folder.of(tiny_model()).save(tmp_path / "float")
    save_file({"v_head.weight": torch.ones(1, 72)}, source / "value_head.safetensors")
    quantize_checkpoint(source, tmp_path / "nano")
    assert "value_head.safetensors" in contents(tmp_path / "nano")
    index = json.loads((tmp_path / "nano/model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == {"model.safetensors"}


def test_the_card_and_inspect_tell_the_origin(source, hub, tmp_path):
    commit = hub.publish("acme/chat", source, "v2")
    for out in ("nano", "again"):
        cli("quantize", "acme/chat", tmp_path / out, "--revision", "v2", "--exclude", "layers.0.*")
    assert contents(tmp_path / "nano") == contents(tmp_path / "again")
    card = ModelCard.load(tmp_path / "nano/README.md")
    expected = {"license": "llama3.2", "base_model": "acme/chat", "base_model_relation": "quantized"}
    assert card.data.to_dict() == expected | {"tags": ["chat", "nano_int8"]}
    assert card.text.endswith(CARD.split("---\n", 2)[2]) and "vllm serve MODEL" in card.text
    size = f"{(tmp_path / 'nano/model.safetensors').stat().st_size / 1000:.1f} kB"
    for text in (card.text, cli("inspect", tmp_path / "nano").stdout):
        assert all(fact in text for fact in ("acme/chat", commit, "--exclude 'layers.0.*'", __version__, size))

    export_checkpoint(tmp_path / "nano", tmp_path / "exported", format="ascend")
    exported = ModelCard.load(tmp_path / "exported/README.md")
    assert exported.data.to_dict() == expected | {"tags": ["chat"]}
    assert "--quantization ascend" in exported.text and "--quantization nano_int8" not in exported.text
    assert exported.text.count("Its own text") == 1 and commit in exported.text


@pytest.mark.parametrize("card", [CARD, CARD.replace("\n", "\r\n"), "\ufeff" + CARD, CARD.replace("[chat]", "[chat")])
def test_nothing_written_holds_a_local_path(card, tmp_path):
    folder = Folder.of(tiny_model())
    folder.config["_name_or_path"] = str(tmp_path / "private")
    source = with_tokenizer(folder.save(tmp_path / "private"))
    (source / "README.md").write_bytes(card.encode())
    (tmp_path / "private.txt").write_text("Some text. " * 9)
    quantize_checkpoint(source, tmp_path / "nano", calibration=tmp_path / "private.txt")
    assert not any(b"private" in data or bytes(tmp_path) in data for data in contents(tmp_path / "nano").values())
    written = ModelCard.load(tmp_path / "nano/README.md")
    assert written.data.base_model is None and "license: llama3.2" in written.content and "Its own" in written.text


def test_a_model_made_from_a_branch_is_judged_against_that_branch(hub, tmp_path):
    for seed, branch in enumerate(("main", "tuned")):
        folder = with_tokenizer(Folder.of(tiny_model(seed=seed)).save(tmp_path / branch))
        hub.publish("acme/chat", folder, branch)
        quantize_checkpoint("acme/chat", tmp_path / f"{branch}-nano", revision=branch)
        hub.publish("acme/nano", tmp_path / f"{branch}-nano", branch)
    (tmp_path / "text.txt").write_text("Some text. " * 9)

    def evaluate(*arguments):
        result = cli("eval", "acme/chat", *arguments, "--text", tmp_path / "text.txt", "--json")
        return json.loads(result.stdout)["kl_mean"], result.stderr

    assert evaluate(tmp_path / "tuned-nano")[0] < 0.001
    assert evaluate("acme/nano", "--candidate-revision", "tuned", "--revision", "tuned")[0] < 0.001
    kl, said = evaluate(tmp_path / "tuned-nano", "--revision", "main")
    assert kl > 0.3 and "the candidate was made from" in said
    shown = json.loads(cli("inspect", "acme/nano", "--revision", "tuned", "--json").stdout)
    assert shown["origin"]["revision"] == hub.revisions["acme/chat", "tuned"][0]
    with pytest.raises(CheckpointError, match="revision tuend"):
        inspect_checkpoint("acme/nano", revision="tuend")
    with pytest.raises(OptionError, match="is a folder"):
        inspect_checkpoint(tmp_path / "main-nano", revision="tuned")
