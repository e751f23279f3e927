import json

import torch
from safetensors.torch import save_file


def merge_new_adapter(model, folder, targets=("q_proj", "up_proj", "down_proj"), rank=4):
    """Write a random adapter in PEFT's layout, add it to `model`'s weights, and return vLLM's request for it."""
    from vllm.lora.request import LoRARequest

    tensors = {}
    for name, module in model.named_modules():
        if name.endswith(targets):
            down, up = torch.randn(rank, module.in_features) / 8, torch.randn(module.out_features, rank) / 4
            tensors |= {
                f"base_model.model.{name}.lora_A.weight": down,
                f"base_model.model.{name}.lora_B.weight": up,
            }
            module.weight += up @ down
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": list(targets),
        "bias": "none",
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest("adapter", 1, str(folder))
