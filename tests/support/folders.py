import re

from vllm_nano_plugin import inspect_checkpoint

from .models import Folder


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def with_files(folder, names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def linked_view(real, view):
    """A folder of links, as the hub's cache makes."""
    view.mkdir()
    for path in real.iterdir():
        (view / path.name).symlink_to(path)
    return view


def counted_bits(folder):
    """Bits a weight as `--bits` counts them: without a tower."""
    summary, tensors = inspect_checkpoint(folder), Folder.read(folder).tensors
    tower = {name: tensor for name, tensor in tensors.items() if re.search("vision|visual|multi_modal", name)}
    bits = summary.bits_per_weight * summary.weights - 8 * sum(tensor.nbytes for tensor in tower.values())
    return bits / (summary.weights - sum(tensor.numel() for name, tensor in tower.items() if ".scale" not in name))
