"""Measures what rounding each row to each width would add to the KL divergence of the model's output.

To second order that is the squared error of the row's output times its Fisher information: the mean
squared gradient of the log-probability of tokens drawn from the model itself.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from ..checkpoint.architecture import GROUPS, HEAD
from ..checkpoint.manifest import Manifest
from ..checkpoint.reader import Checkpoint
from ..checkpoint.staging import writing_to_temporary_folder
from ..numerics.compensated import Compensator
from ..progress import Progress
from .budget import WIDTHS, Costs
from .layerwise import LayerRunner

MAX_WINDOWS = 8  # ranking rows needs less text than rounding them does


def measure_costs(source: Checkpoint, target: Manifest, text: list[torch.Tensor], progress: Progress) -> Costs:
    runner, layers = LayerRunner(source, text[:MAX_WINDOWS]), target.architecture.layers
    costs: Costs = {}
    lengths = [state.shape[1] for state in runner.states]
    with writing_to_temporary_folder():
        temporary = tempfile.TemporaryDirectory()
    with temporary as scratch:  # keeps memory independent of depth
        for number in progress.track(range(layers), "Measuring errors", layers):
            with writing_to_temporary_folder():
                save_file({"states": torch.cat(runner.states, dim=1)}, Path(scratch, str(number)))
            layer = runner.observe(number, with_covariance=True)
            for group, seen in layer.inputs.items():
                compensator = Compensator(seen.take_hessian())
                costs |= {layer.prefix + n: _errors(compensator, layer.tensors[f"{n}.weight"]) for n in group}
            del layer, compensator  # before the next layer's take their place
        head = source.tensors.read(source.stored_name(f"{HEAD}.weight")).to(runner.device, torch.float32)
        gradients, head_information = _output_gradients(runner, head)
        if HEAD in target.modules:
            compensator = Compensator(runner.observe_head().take_hessian())
            costs[HEAD] = _errors(compensator, head) * head_information.cpu()
        del head
        for number in progress.track(reversed(range(layers)), "Measuring their effect", layers):
            inputs = load_file(Path(scratch, str(number)))["states"].to(runner.device).split(lengths, dim=1)
            for name, information in _backward(runner, number, inputs, gradients).items():
                costs[target.architecture.layer_prefix(number) + name] *= information.cpu()
    return {name: cost for name, cost in costs.items() if name in target.modules}


def _errors(compensator: Compensator, weight: torch.Tensor) -> torch.Tensor:
    return torch.stack([compensator.steps_and_errors(weight, bits)[1] for bits in WIDTHS]).cpu()


@torch.enable_grad()
def _output_gradients(runner: LayerRunner, head: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The gradient at each final state, and the information of each of the head's rows."""
    generator = torch.Generator(runner.device).manual_seed(0)
    gradients, information = [], head.new_zeros(len(head))
    for state in runner.states:
        state = state.clone().requires_grad_()
        normed = runner.decoder.norm(state)
        probabilities = (normed.detach()[0] @ head.T).softmax(-1)
        drawn = torch.multinomial(probabilities, 1, generator=generator)[:, 0]
        gradients.append(torch.autograd.grad(normed, state, (probabilities @ head - head[drawn])[None])[0])
        information += (probabilities * (1 - probabilities)).sum(0)
    return gradients, information


@torch.enable_grad()
def _backward(
    runner: LayerRunner, number: int, inputs: Sequence[torch.Tensor], gradients: list[torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Move `gradients` to the layer's input, and return the information of each linear's rows."""
    layer, names = runner.load(number), [name for group in GROUPS for name in group]
    outputs: dict[torch.nn.Module, torch.Tensor] = {}
    linears = [layer.get_submodule(name) for name in names]
    hooks = [linear.register_forward_hook(lambda module, _, out: outputs.update({module: out})) for linear in linears]
    squares = []
    for index, state in enumerate(inputs):
        result = runner.call(layer, state.requires_grad_())
        gradients[index], *found = torch.autograd.grad(
            result, [state, *map(outputs.__getitem__, linears)], gradients[index]
        )
        squares.append([gradient.square().sum((0, 1)) for gradient in found])
    for hook in hooks:
        hook.remove()
    layer.to_empty(device="meta")
    return {name: torch.stack(parts).sum(0) for name, *parts in zip(names, *squares, strict=True)}
