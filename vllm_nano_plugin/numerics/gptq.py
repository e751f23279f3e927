"""Error-compensated rounding: each column's error is offset in the columns still to be rounded (Frantar's GPTQ)."""

import torch

from .rotation import rotate
from .rows import Rows, as_divisors, largest_code, narrowest, row_blocks, row_steps, storable_steps

_BLOCK_COLUMNS = 64
_DAMPING = 0.01
# Rows of few bits gain from a finer step that clips their largest values.
_CLIPS = {2: (0.25, 0.35, 0.45, 0.6), 4: (0.55, 0.65, 0.75, 0.85, 1.0), 6: (0.8, 0.87, 0.94, 1.0), 8: (1.0,)}


class Gptq:
    """For the linears whose input has this mean outer product, which is overwritten. It may rotate their rows."""

    def __init__(self, covariance: torch.Tensor, rotates: bool = False) -> None:
        self._rotates = rotates
        if rotates:
            covariance.copy_(rotate(covariance).T)
            covariance.copy_(rotate(covariance))
        energy = covariance.diagonal()
        self._energy = energy + _DAMPING * energy.mean().clamp_min(1e-20)
        # Columns that matter most go first, while there are many left to absorb their errors.
        self._order = energy.argsort(descending=True, stable=True)
        backwards = self._order.flip(0)
        covariance.copy_(covariance[backwards[:, None], backwards])
        covariance.diagonal().copy_(self._energy[backwards])
        # In rounding order, the covariance is `upper @ upper.T`.
        upper = covariance.copy_(torch.linalg.cholesky(covariance)).flip(0, 1)
        pivots = upper.diagonal().clone()
        self._share_left = float(pivots.square().sum() / self._energy.sum())
        self._feedback = upper.div_(pivots)

    def steps_and_errors(self, weight: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's best step, as it will be stored, and the squared error of its output after compensation."""
        weight = rotate(weight) if self._rotates else weight
        limit, widest = largest_code(bits), row_steps(weight, bits)
        steps = torch.stack([storable_steps(widest * clip) for clip in _CLIPS[bits]])
        errors = torch.empty_like(steps)
        for block in row_blocks(*weight.shape):
            for choice, step in enumerate(steps[:, block]):
                codes = (weight[block] / as_divisors(step)).round().clamp(-limit, limit)
                errors[choice, block] = (codes * step[:, None] - weight[block]).square() @ self._energy
        least, best = errors.min(dim=0)
        return steps.gather(0, best[None])[0], least * self._share_left

    def round(self, weight: torch.Tensor, bits: torch.Tensor) -> Rows:
        """`bits` holds each row's width."""
        steps, limits = weight.new_empty((2, len(weight)))
        for width in bits.unique().tolist():
            rows = (bits == width).to(weight.device)
            steps[rows], limits[rows] = self.steps_and_errors(weight[rows], width)[0], largest_code(width)
        weight = rotate(weight) if self._rotates else weight
        exact = (weight / as_divisors(steps)).T[self._order]  # a column a row, in units of steps
        codes, errors, floors = torch.empty_like(exact), torch.empty_like(exact), -limits
        for start in range(0, len(exact), _BLOCK_COLUMNS):
            block = slice(start, start + _BLOCK_COLUMNS)
            wanted = torch.addmm(exact[block], self._feedback[:start, block].T, errors[:start])
            for column, values in enumerate(wanted, start):
                values.addmv_(errors[start:column].T, self._feedback[start:column, column])
                torch.clamp(values.round_(), floors, limits, out=codes[column])
                torch.sub(exact[column], codes[column], out=errors[column])
        return Rows(codes.to(torch.int8)[self._order.argsort()].T.contiguous().cpu(), narrowest(steps).cpu())
