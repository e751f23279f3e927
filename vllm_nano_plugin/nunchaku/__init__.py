"""Packs weights for Nunchaku in plain torch, byte for byte as DeepCompressor does. docs/export.md has the details."""

from .awq import quantize_and_pack_adanorm_linear, unpack_adanorm_linear
from .common import Unpacked, find_low_rank
from .nvfp4 import quantize_and_pack_nvfp4_linear, quantize_and_pack_qkv_nvfp4, unpack_nvfp4_linear, unpack_qkv_nvfp4

__all__ = [
    "Unpacked",
    "find_low_rank",
    "quantize_and_pack_adanorm_linear",
    "quantize_and_pack_nvfp4_linear",
    "quantize_and_pack_qkv_nvfp4",
    "unpack_adanorm_linear",
    "unpack_nvfp4_linear",
    "unpack_qkv_nvfp4",
]
