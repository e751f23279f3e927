import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_nano_plugin import OptionError, load_model, quantize_checkpoint
from vllm_nano_plugin.numerics.gptq import Gptq

from .support.models import Folder, logprobs, pack_bits, round_rows, tiny_model, with_tokenizer


@given(seed=st.integers(0, 2**31), columns=st.integers(40, 150), bits=st.sampled_from([4, 6, 8]))
def test_compensation_halves_the_error_on_correlated_inputs(seed, columns, bits):
    torch.manual_seed(seed)
    x, weight = torch.randn(500, 8) @ torch.randn(8, columns) + torch.randn(500, columns) / 4, torch.randn(30, columns)
    rows = Gptq(x.T @ x / 500).round(weight, torch.full((30,), bits))
    q, scale = round_rows(weight, bits)
    assert int(rows.q.abs().max()) < 2 ** (bits - 1)
    assert (x @ (rows.dequantize() - weight).T).norm() < 0.6 * (x @ (q * scale.float()[:, None] - weight).T).norm()


def test_inputs_and_rows_of_zeros_round_plainly():
    weight = torch.tensor([[0.0, 0.0], [127.0, -3.2]])
    assert Gptq(torch.zeros(2, 2)).round(weight, torch.tensor([4, 8])).q.tolist() == [[0, 0], [127, -3]]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    model = tiny_model("qwen2", vocab_size=300, hidden_size=128, intermediate_size=256, tie_word_embeddings=False)
    # The first half of these rows has no effect on the output, though their weights are the largest.
    model.model.layers[0].mlp.up_proj.weight[:128] *= 4
    model.model.layers[0].mlp.down_proj.weight[:, :128] = 0
    (folder / "text.txt").write_text("".join(map(chr, random.Random(0).choices(range(33, 127), k=1100))))
    return model, with_tokenizer(Folder.of(model).save(folder / "float")), folder / "text.txt"


def test_a_size_is_met_and_spent_on_the_rows_that_matter(source, tmp_path):
    model, folder, text = source
    errors = []
    for bits in (4.5, 6.5, 7.7):
        summary = quantize_checkpoint(folder, tmp_path / str(bits), bits=bits, calibration=text).output
        assert summary.bits_per_weight == pytest.approx(bits, rel=0.01)
        errors.append((logprobs(load_model(tmp_path / str(bits))) - logprobs(model)).abs().mean())
    assert errors[0] > 2 * errors[1] > 2 * errors[2] and errors[2] < 0.05
    assert Folder.read(tmp_path / "7.7").tensors["model.layers.0.mlp.up_proj.deg_idx"].tolist() == list(range(128))

    written = Folder.read(tmp_path / "6.5")
    name = next(name for name, spec in written.config["nanollm_modules"].items() if spec.get("bits") == 6)
    rows = load_model(tmp_path / "6.5").get_submodule(name).rows().q[written.tensors[f"{name}.deg_idx"]]
    assert torch.equal(written.tensors[f"{name}.deg_q_packed"], pack_bits(rows, 6))
    assert written.config["quantization_config"]["format_version"] == 2


def test_a_size_in_bytes_and_the_same_bytes_each_time(source, tmp_path):
    _, folder, text = source
    for out in "ab":
        result = quantize_checkpoint(folder, tmp_path / out, size=260_000, calibration=text, activations="static")
        assert result.output.file_bytes == pytest.approx(260_000, rel=0.01)
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 1.5}, "between.*bits a weight"),
        ({"bits": float("nan")}, "between"),
        ({"size": 10**9}, "--size.*between"),
        ({"bits": 6, "size": 1}, "one of them"),
        ({"bits": 6, "calibration": None}, "--calibration"),
    ],
)
def test_a_size_that_cannot_be_met_is_refused(options, message, source, tmp_path):
    with pytest.raises(OptionError, match=message):
        quantize_checkpoint(source[1], tmp_path / "out", **{"calibration": source[2]} | options)
    assert not list(tmp_path.iterdir())
