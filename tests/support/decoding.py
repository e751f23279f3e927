"""A module's weight from its files, by the format's description and without the package's code."""

import numpy as np
import torch

from .kernels import sylvester


def decode(folder, name):
    spec = folder.config["nanollm_modules"][name]
    parts = {key.rpartition(".")[2]: value for key, value in folder.tensors.items() if key.startswith(f"{name}.")}
    if "q" in parts:
        weight = parts["q"] * parts["scale"].double()[:, None]
    else:
        rows, columns, bits = spec["out_features"], spec["in_features"], spec["bits"]
        stream = np.unpackbits(parts["deg_q_packed"].numpy(), axis=1, count=columns * bits, bitorder="little")
        fields = torch.from_numpy(stream.reshape(-1, columns, bits) @ 2 ** np.arange(bits))
        assert spec["deg_is_rest"]
        rest = sorted(set(range(rows)) - set(parts["prot_idx"].tolist()))
        weight = torch.zeros(rows, columns, dtype=torch.float64)
        weight[parts["prot_idx"]] = parts["prot_q"] * parts["prot_scale"].double()[:, None]
        weight[rest] = (fields - (2 ** (bits - 1) - 1)) * parts["deg_scale"].double()[:, None]
    return sylvester(weight) if spec.get("rotation") else weight
