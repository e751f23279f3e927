from vllm.model_executor.models.qwen3_next_mtp import Qwen3NextMTP

from .native_mtp import NativeMtpMixin


class CustomQwen3NextMTP(NativeMtpMixin, Qwen3NextMTP):
    pass
