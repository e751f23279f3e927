# borrow_operators.py appends this to vLLM's `_cpu_ops.py`. It bridges what the lender's operators lack.
import torch


def cpu_topk_topp_exact(logits, k, p):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))


def _without_checkpoints(name):
    """The newer arguments save recurrent states within a prompt, for the prefix cache."""
    with_defaults = globals()[name]

    def call(*args, **kwargs):
        import inspect

        operator = getattr(torch.ops._C, name)
        given = inspect.signature(with_defaults).bind(*args, **kwargs)
        given.apply_defaults()
        known = len(operator.default._schema.arguments)
        if any(value is not None for value in given.args[known : known + 1]):  # where they would be saved
            raise NotImplementedError(f"The borrowed {name} cannot do this. Turn prefix caching off.")
        return operator(*given.args[:known])

    return call


chunk_gated_delta_rule_cpu = _without_checkpoints("chunk_gated_delta_rule_cpu")
mamba_chunk_scan_fwd_cpu = _without_checkpoints("mamba_chunk_scan_fwd_cpu")
