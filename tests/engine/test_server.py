import asyncio
import json

import psutil
import pytest

from ..support.drafts import drafting, one_layer_model, oracle_head
from ..support.models import encode, with_tokenizer
from ..support.server import serving


def test_vllm_serve_streams_a_chat_answer(smol_nano, tmp_path):
    from openai import OpenAI

    with serving(smol_nano, tmp_path / "log", "--quantization", "nano_int8") as (url, _):
        stream = OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions.create(
            model=str(smol_nano),
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=16,
            stream=True,
        )
        pieces = [chunk.choices[0].delta.content or "" for chunk in stream]
    assert len(pieces) > 2 and "Paris" in "".join(pieces)
    assert "121 layers use kernel" in (tmp_path / "log").read_text()


async def answers_under_load(url, model):
    """64 streams at once. Every fourth hangs up early, and the rest return their token counts."""
    from openai import AsyncOpenAI

    async def ask(client, number):
        stream = await client.completions.create(
            model=model,
            prompt="x" * (1 + number),
            max_tokens=40,
            temperature=number % 3 / 2,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True, "top_k": number % 5},
        )
        async for chunk in stream:
            if number % 4 == 0:
                return await stream.close()
            if chunk.usage:
                return chunk.usage.completion_tokens

    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        return await asyncio.gather(*(ask(client, number) for number in range(64)))


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [False, True])
def test_many_clients_that_come_and_go(drafts, tmp_path):
    target = with_tokenizer(encode(one_layer_model("qwen3", vocab_size=259)).save(tmp_path / "nano"))
    config = drafting(oracle_head(target, tmp_path / "head"))["speculative_config"]
    flags = ["--num-gpu-blocks-override", "80", *["--speculative-config", json.dumps(config)] * drafts]
    with serving(target, tmp_path / "log", *flags) as (url, process):
        resident, server = [], psutil.Process(process.pid)
        for _ in range(12):
            assert asyncio.run(answers_under_load(url, str(target))) == [None, 40, 40, 40] * 16
            resident.append(sum(part.memory_info().rss for part in [server, *server.children(recursive=True)]))
    assert resident[-1] - resident[3] < 20e6, resident
