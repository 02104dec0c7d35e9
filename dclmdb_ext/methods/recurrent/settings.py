"""The settings of `recurrent`."""

import numpy as np

from dclmdb_ext.config.declare import setting
from dclmdb_ext.config.fitting import DATA_DEPENDENT_DEFAULT
from dclmdb_ext.methods.families.sequential import SequenceSettings

POPULARITY_WEIGHT = 0.5  # the weight of log(1 + popularity) in the logits and in the prior


class RecurrentSettings(SequenceSettings):
    batch_size: int = setting(
        None, f"events per step {DATA_DEPENDENT_DEFAULT}", least=1, most=2**16
    )
    temperature: float = setting(
        None, f"the divisor of cosine similarities {DATA_DEPENDENT_DEFAULT}", least=0.02
    )
    candidates: int = setting(
        None, f"sampled items in the softmax's denominator {DATA_DEPENDENT_DEFAULT}", least=1
    )
    rounding: bool = setting(True, "multiply in bfloat16 where the hardware supports it")

    @property
    def layer_sizes(self) -> np.ndarray:
        """Each block is a layer of moving averages, and then a SwiGLU layer twice as wide."""
        return np.array([[self.dim, self.dim], [2 * self.dim, 0]] * self.blocks, np.int64)
