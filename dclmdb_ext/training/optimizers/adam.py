"""AdamW on one flat tensor of parameters, in one kernel call per step."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw


class FlatAdam:
    """AdamW with eagerly allocated state, so that a checkpoint can be loaded in place."""

    def __init__(self, parameters: Tensor, weight_decay: float) -> None:
        self.parameters, self._weight_decay = parameters, weight_decay
        self._means, self._squares = torch.zeros_like(parameters), torch.zeros_like(parameters)
        self._step_count = parameters.new_zeros(())

    def get_state(self) -> dict[str, Tensor]:
        """Returns the tensors that a checkpoint saves, and restores in place."""
        return {
            "parameters": self.parameters,
            "means": self._means,
            "squares": self._squares,
            "step_count": self._step_count,
        }

    def apply_gradient(self, gradient: Tensor, lr: float) -> None:
        """Updates `parameters` in place."""
        adamw(
            *([self.parameters], [gradient], [self._means], [self._squares], []),
            [self._step_count],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.98,
            lr=lr,
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )
