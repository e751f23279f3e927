from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_nano_plugin import CheckpointError, OptionError
from vllm_nano_plugin.kernels.base import LayerConfig, set_tensors
from vllm_nano_plugin.kernels.experts import ExpertsConfig
from vllm_nano_plugin.kernels.selection import CPU_KERNELS, choose_experts_kernel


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


def sylvester(x):
    """`x` times the rotation, from the closed form of its entries."""
    signs = [[(-1) ** (row & column).bit_count() for column in range(64)] for row in range(64)]
    return (x.double().unflatten(-1, (-1, 64)) @ torch.tensor(signs).double() / 8).flatten(-2)


def rounded(x, mode, rule=None):
    """What a kernel in this mode sees of `x`."""
    if mode == "static":
        return ((x / rule.scale).round() + rule.offset).clamp(-128, 127).sub(rule.offset) * rule.scale
    if mode == "grouped":
        return torch.cat([rounded(x[:, start : start + 128], "dynamic") for start in range(0, x.shape[1], 128)], 1)
    step = x.abs().amax(-1, keepdim=True) / 127
    codes = (x / step).round()
    if mode == "sinks":  # two terms are as good as no rounding
        return torch.where(codes.abs().mean(-1, keepdim=True) < 10, x, codes * step)
    return codes * step if mode == "dynamic" else x


def assert_near(actual, expected):
    assert (actual - expected).norm() <= 4 * torch.finfo(actual.dtype).eps * expected.norm()


def check_int4_rows(kernel_class, rows, widths, int4_rows, dtype=torch.float16, **config):
    """For an accelerator's weight-only kernel."""
    torch.manual_seed(0)
    q, scale = random_rows(rows, 256, widths)
    kernel, layer = prepared(kernel_class, q, scale, dtype, rotated=True, **config)
    x, bias = torch.randn(3, 256).to(dtype), torch.randn(rows).to(dtype)
    assert_near(kernel.linear(layer, x, bias), sylvester(x) @ (q * scale.double()[:, None]).T + bias)
    assert "qweight" in dict(layer.named_parameters())  # a reload must remove it, since it marks a repacked layer
    if int4_rows:
        assert layer.int4_packed.nbytes == int4_rows * 256 // 2
        assert all(tensor.nbytes < 0.7 * q.nbytes for tensor in layer.parameters())
        set_tensors(layer, qweight=torch.full_like(q, 100), weight_scale=scale.float()[:, None])
        with pytest.raises(CheckpointError, match="fewer 4-bit rows"):  # as in a reload
            kernel.prepare(layer)
    else:
        assert not hasattr(layer, "int4_packed")


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


_ACTIVATIONS = {
    "silu": lambda gate: gate * gate.sigmoid(),
    "gelu": lambda gate: gate * torch.special.ndtr(gate),
    "gelu_tanh": lambda gate: gate * (1 + ((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)).tanh()) / 2,
}


class Mixture:
    """Random int8 experts."""

    def __init__(self, count, hidden, inner, function="silu", widths=(8,)):
        torch.manual_seed(0)
        self.count, self.hidden, self.inner, self.function = count, hidden, inner, function
        self.tensors = {}
        for stem, rows, columns in (("w13", inner * (1 + (function != "relu2_no_mul")), hidden), ("w2", hidden, inner)):
            q, scale = random_rows(count * rows, columns, widths)
            self.tensors[f"{stem}_weight"] = q.view(count, rows, columns)
            self.tensors[f"{stem}_weight_scale"] = 3 * scale.float().view(count, rows, 1)
            if function == "swigluoai":
                self.tensors[f"{stem}_weight_offset"] = 4 * torch.randn(count, rows, 1)

    def route(self, tokens, slots, dtype=torch.float32):
        weights, ids = torch.rand(tokens, self.count).topk(slots)
        return torch.randn(tokens, self.hidden).to(dtype), weights, ids.int()

    def config(self, mode="weight_only", dtype=torch.float32):
        return ExpertsConfig(self.hidden, self.inner, dtype, "cpu", mode, self.function, may_narrow=True)

    def kernel(self, name, mode="weight_only", dtype=torch.float32):
        try:
            return self.loaded(choose_experts_kernel(self.config(mode, dtype), CPU_KERNELS, name))
        except OptionError as error:
            pytest.skip(str(error))

    def loaded(self, kernel):
        layer = torch.nn.Module()
        set_tensors(layer, **self.tensors)
        kernel.prepare(layer)
        return lambda x, weights, ids, expert_map=None: kernel.experts(layer, x, weights, ids, expert_map)

    def exact(self, x, weights, ids):
        inner, outer = (self.tensors[f"{s}_weight"] * self.tensors[f"{s}_weight_scale"].double() for s in ("w13", "w2"))
        values = torch.einsum("eih,th->tei", inner, x.double())
        if self.function == "swigluoai":
            gate, up = (values + self.tensors["w13_weight_offset"][..., 0]).chunk(2, -1)
            values = gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid() * (up.clamp(-7, 7) + 1)
        elif self.function in _ACTIVATIONS:
            values = _ACTIVATIONS[self.function](values[..., : self.inner]) * values[..., self.inner :]
        else:
            values = values.clamp_min(0) ** 2
        shares = ((ids[..., None] == torch.arange(self.count)) * weights[..., None].double()).sum(1)
        bias = self.tensors.get("w2_weight_offset", torch.zeros(self.count, 1, 1))[..., 0]
        return torch.einsum("ehi,tei,te->th", outer, values, shares) + shares @ bias.double()


class NoValueIsRead(TorchDispatchMode):
    """Of our own calls. What an operator's stand-in does within it is not seen."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags), operator
        return operator(*args, **kwargs or {})
