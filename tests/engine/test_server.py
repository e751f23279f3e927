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
