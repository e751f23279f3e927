"""How a model's files spell its tensors' names. A copy keeps that spelling, which is what loaders expect."""

from .architecture import Architecture


class Spelling:
    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self._tensors: dict[str, str] = {}
        self._modules: dict[str, str] = {}

    def learn(self, stored: str) -> str:
        """Note a stored name, and return the canonical one."""
        name = self._architecture.canonical(stored)
        self._tensors[name] = stored
        self._modules[name.rpartition(".")[0]] = stored.rpartition(".")[0]
        return name

    def of_module(self, module: str) -> str:
        return self._modules.get(module, module)

    def of_tensor(self, name: str) -> str:
        module, dot, part = name.rpartition(".")
        return self._tensors.get(name) or self.of_module(module) + dot + part
