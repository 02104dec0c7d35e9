"""The settings of `softmax`."""

from dclmdb_ext.config.declare import setting
from dclmdb_ext.config.fitting import DATA_DEPENDENT_DEFAULT
from dclmdb_ext.methods.families.gradient import GradientMethod


class SoftmaxSettings(GradientMethod.Settings):
    init_std: float = setting(0.02, "the standard deviation of the initial embeddings", least=1e-9)
    temperature: float = setting(
        None, f"the divisor of cosine similarities {DATA_DEPENDENT_DEFAULT}", least=0.02
    )
    candidates: int = setting(
        None, "items in the denominator (default: all of up to 3,072, else 2,048)", least=1
    )
    rounding: bool = setting(True, "multiply in bfloat16 where the hardware supports it")
