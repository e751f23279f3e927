import pytest
import torch

from vllm_nano_plugin.kernels.base import LayerConfig, set_tensors


def prepared(kernel_class, q, scale, dtype=torch.float32, activations="weight_only", **config):
    """A kernel and its layer, or a skip where this machine cannot run the kernel."""
    config = LayerConfig(*q.shape, dtype, config.pop("device_type", "cpu"), activations, **config)
    if reason := kernel_class.why_not(config):
        pytest.skip(f"{kernel_class.name}: {reason}")
    kernel, layer = kernel_class(config), torch.nn.Module()
    set_tensors(layer, qweight=kernel.allocate().copy_(q), weight_scale=scale.float()[:, None])
    kernel.prepare(layer)
    return kernel, layer


def random_rows(rows, columns, widths=(8,)):
    """Rows that use the whole range of their width, the top field value included."""
    bits = torch.tensor(widths)[torch.randint(len(widths), (rows, 1))]
    q = torch.randint(256, (rows, columns)) % 2**bits - 2 ** (bits - 1) + (bits < 8)
    return q.to(torch.int8), ((0.5 + torch.rand(rows)) / 2 ** (bits[:, 0] - 1) / columns**0.5).half()


def rounded(x, mode, rule=None):
    """What a kernel in this mode sees of `x`."""
    if mode == "static":
        return ((x / rule.scale).round() + rule.offset).clamp(-128, 127).sub(rule.offset) * rule.scale
    step = x.abs().amax(-1, keepdim=True) / 127
    return (x / step).round() * step if mode == "dynamic" else x


def assert_near(actual, expected):
    assert (actual - expected).norm() <= 4 * torch.finfo(actual.dtype).eps * expected.norm()
