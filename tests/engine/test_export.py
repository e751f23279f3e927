import pytest

from vllm_nano_plugin import export_checkpoint

from ..support.models import EVERY_KIND, Mixed, assert_close, encode, logprobs, tiny_model, with_static_scales
from ..support.process import logprobs_in_new_process


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_stock_vllm_serves_a_compressed_tensors_export(tmp_path):
    model = tiny_model("qwen2", tie_word_embeddings=False, intermediate_size=192)
    # Six-bit values, since vLLM's own int8 kernel saturates on larger ones where the processor lacks VNNI.
    narrow = dict.fromkeys(("_proj", "lm_head"), Mixed(bits=6, protected=0, packed=False))
    kinds = {name: kind for name, kind in EVERY_KIND.items() if kind == "float"} | narrow
    source = with_static_scales(encode(model, kinds)).save(tmp_path / "nano")
    export_checkpoint(source, tmp_path / "out", format="compressed-tensors")
    served, log = logprobs_in_new_process(tmp_path / "out", tmp_path, environment={"VLLM_PLUGINS": ""})
    assert "nano_int8:" not in log
    assert_close(served, logprobs(model), 0.5, 0.05)
