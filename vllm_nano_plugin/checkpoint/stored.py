"""A quantized module in the form that it has on disk."""

from dataclasses import dataclass

import torch

from ..errors import CheckpointError
from ..numerics.packing import pack, unpack
from ..numerics.rotation import rotate
from ..numerics.rows import Rows, quantize_rows, storable_bias
from .schema import EmbeddingSpec, Int8LinearSpec, ModuleSpec, TrueQuantSpec, with_dtypes


@dataclass(frozen=True)
class StoredModule:
    spec: ModuleSpec
    tensors: dict[str, torch.Tensor]  # by the last part of their names

    @classmethod
    def from_rows(
        cls, name: str, spec: EmbeddingSpec | Int8LinearSpec, rows: Rows, bias: torch.Tensor | None
    ) -> "StoredModule":
        tensors = rows._asdict()
        if bias is not None:
            tensors["bias"] = storable_bias(bias, rows.scale)
        stored = cls(with_dtypes(spec, rows.scale, tensors.get("bias")), tensors)
        if stored.find_fault():
            raise CheckpointError(f"{name}: the weight or bias holds NaN or infinity. Check the source model.")
        return stored

    def narrowed(self, bits: torch.Tensor) -> "StoredModule":
        """This int8 linear with its rows of fewer than 8 `bits`, which share one width, packed."""
        width = int(bits.min())
        if width == 8:
            return self
        tensors = {} if self.bias is None else {"bias": self.bias}
        for group, index in (("prot", (bits == 8).nonzero()[:, 0]), ("deg", (bits < 8).nonzero()[:, 0])):
            tensors |= {f"{group}_{part}": self.tensors[part][index] for part in ("q", "scale")}
            tensors[f"{group}_idx"] = index
        tensors["deg_q_packed"] = pack(tensors.pop("deg_q"), width)
        counts = {f"{group}_rows": len(tensors[f"{group}_idx"]) for group in ("prot", "deg")}
        spec = TrueQuantSpec.model_validate(
            self.spec.model_dump(exclude={"kind"}, exclude_none=True) | counts | {"bits": width}
        )
        return StoredModule(spec, tensors)

    @property
    def bias(self) -> torch.Tensor | None:
        return self.tensors.get("bias")

    def file_tensors(self) -> dict[str, torch.Tensor]:
        """Readers expect a tensor for an empty group too."""
        lacks_rows = "deg_idx" in self.tensors and "deg_q_packed" not in self.tensors
        return self.tensors | {"deg_q": self.group("deg").q} if lacks_rows else self.tensors

    def group(self, group: str) -> Rows:
        """The `prot` or `deg` rows of a truequant module, in stored order."""
        assert isinstance(self.spec, TrueQuantSpec)
        scale, columns = self.tensors[f"{group}_scale"], self.spec.in_features
        if not len(scale):
            return Rows(scale.new_empty((0, columns), dtype=torch.int8), scale)
        if f"{group}_q" in self.tensors:
            return Rows(self.tensors[f"{group}_q"], scale)
        assert self.spec.bits
        return Rows(unpack(self.tensors["deg_q_packed"], self.spec.bits, columns), scale)

    def rows(self) -> Rows:
        """The whole matrix as int8, in output order, and rotated if `spec` says so. A row in neither group is zero."""
        if not isinstance(self.spec, TrueQuantSpec):
            return Rows(self.tensors["q"], self.tensors["scale"])
        q = self.tensors["prot_q"].new_zeros(self.spec.shape)
        scale = self.tensors["prot_scale"].new_zeros(len(q))
        for group in ("prot", "deg"):
            index = self.tensors[f"{group}_idx"]
            q[index], scale[index] = self.group(group)
        return Rows(q, scale)

    def rows_for(self, rotated: bool, device: torch.device | None = None) -> Rows:
        """For a reader whose inputs are rotated, or are not. Rows that are stored the other way are rounded again."""
        if rotated == bool(self.spec.rotation):
            return self.rows()
        return quantize_rows(self.rows(), rotates=True, device=device)

    def weight(self) -> torch.Tensor:
        """The float32 matrix that the module stands for."""
        values = self.rows().dequantize()
        return rotate(values) if self.spec.rotation else values

    def find_fault(self) -> str | None:
        """What is wrong with the values. Names, shapes and dtypes are the ledger's job."""
        for part, tensor in self.tensors.items():
            if tensor.is_floating_point() and not tensor.isfinite().all():
                return f"{part} is not finite: it holds NaN or infinity"
        if isinstance(self.spec, TrueQuantSpec):
            for part in ("prot_idx", "deg_idx"):
                outside = (self.tensors[part] < 0) | (self.tensors[part] >= self.spec.out_features)
                if outside.any():
                    row = int(self.tensors[part][outside][0])
                    return f"{part} holds the row index {row}, out of range for {self.spec.out_features} rows"
            counts = torch.cat([self.tensors["prot_idx"], self.tensors["deg_idx"]]).bincount()
            if (counts > 1).any():
                return f"the row index {int(counts.argmax())} is given twice in prot_idx and deg_idx"
        return None


# A float tensor under its own name, or a quantized module under the module's name.
Entry = tuple[str, torch.Tensor | StoredModule]
