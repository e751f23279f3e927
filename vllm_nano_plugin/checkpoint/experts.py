"""A layer's routed experts. However they are stored, each projection of each is a matrix of its own."""

import re
from dataclasses import dataclass, field, replace

GATE, UP, DOWN = "gate_proj", "up_proj", "down_proj"
_PROJECTIONS = {GATE: GATE, UP: UP, DOWN: DOWN, "w1": GATE, "w3": UP, "w2": DOWN}
_PER_EXPERT = re.compile(rf"(?P<stem>.+\.experts)\.(?P<number>\d+)\.(?P<leaf>{'|'.join(_PROJECTIONS)})\.(?P<part>\w+)")


@dataclass(frozen=True)
class Experts:
    """Their matrices are named `{name}.{number}.{projection}`."""

    name: str
    layer: str  # the decoder layer that holds them
    count: int
    hidden_size: int
    intermediate_size: int
    is_gated: bool
    # transformers holds them in two parameters, each a stack with an entry for each expert: gate and up, then down.
    stacks: tuple[str, str] = field(compare=False)
    transposed: bool = field(compare=False)  # those entries have a row for each input
    interleaved: bool = False  # the first stack's outputs alternate between gate and up
    has_bias: bool = False  # then each stack has one of biases, under its name and `_bias`

    @property
    def projections(self) -> tuple[str, ...]:
        return (GATE, UP, DOWN) if self.is_gated else (UP, DOWN)

    @property
    def stacked_projections(self) -> dict[str, tuple[str, ...]]:
        """What each of the two stacks holds, in the order of its rows."""
        return {self.stacks[0]: self.projections[:-1], self.stacks[1]: (DOWN,)}

    def shape(self, projection: str) -> tuple[int, int]:
        sizes = self.hidden_size, self.intermediate_size
        return sizes if projection == DOWN else sizes[::-1]

    def rows_in_stack(self, projection: str) -> slice:
        rows = self.shape(projection)[0]
        if projection == DOWN or not self.is_gated:
            return slice(rows)
        place = (GATE, UP).index(projection)
        return slice(place, None, 2) if self.interleaved else slice(place * rows, (place + 1) * rows)

    def stack_shape(self, stack: str, transposed: bool) -> tuple[int, int, int]:
        projections = self.stacked_projections[stack]
        rows, columns = self.shape(projections[0])
        rows *= len(projections)
        return (self.count, columns, rows) if transposed else (self.count, rows, columns)

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all that transformers holds for them."""
        shapes: dict[str, tuple[int, ...]] = {stack: self.stack_shape(stack, self.transposed) for stack in self.stacks}
        if self.has_bias:
            shapes |= {f"{stack}_bias": self.stack_shape(stack, False)[:2] for stack in self.stacks}
        return shapes

    def modules(self) -> list[str]:
        return [f"{self.name}.{number}.{projection}" for number in range(self.count) for projection in self.projections]

    def moved_to(self, layer: str) -> "Experts":
        name, first, second = (layer + name.removeprefix(self.layer) for name in (self.name, *self.stacks))
        return replace(self, name=name, layer=layer, stacks=(first, second))


@dataclass(frozen=True)
class ExpertTensor:
    """The parts of a name such as `model.layers.0.mlp.experts.7.w2.weight`."""

    stem: str
    number: int
    leaf: str
    part: str

    @classmethod
    def parse(cls, name: str) -> "ExpertTensor | None":
        found = _PER_EXPERT.fullmatch(name)
        return cls(found["stem"], int(found["number"]), found["leaf"], found["part"]) if found else None

    @property
    def projection(self) -> str:
        return _PROJECTIONS[self.leaf]


def split_module(module: str) -> tuple[str, int, str]:
    """An expert's matrix as the name of its layer's experts, its number and its projection."""
    name, number, projection = module.rsplit(".", 2)
    return name, int(number), projection
