from vllm.model_executor.models.qwen3_5_mtp import Qwen3_5MTP

from .native_mtp import NativeMtpMixin


class CustomQwen3_5MTP(NativeMtpMixin, Qwen3_5MTP):
    pass
