"""Settings for the device and the execution. They are not stored with a model."""

from dclmdb_ext.config.declare import SettingGroup, setting

BACKENDS = ("auto", "native", "torch")


class RuntimeSettings(SettingGroup):
    device: str = setting("auto", "cpu, cuda, cuda:1 ...; auto uses a GPU when there is one")
    backend: str = setting("auto", "compiled kernels, or pure torch", choices=BACKENDS)
    threads: int | None = setting(None, "CPU threads (default: torch's)", least=1, most=1024)
    vector_search: str = setting(
        "auto", "auto uses the approximate index of a large model", choices=("auto", "exact")
    )
    route: str = setting(
        "auto", "auto uses a fused kernel where the method has one", choices=("auto", "autograd")
    )
    progress: bool = setting(True, "show progress on stderr")
    checkpoint_seconds: float = setting(
        2.0, "the minimum interval between checkpoints; 0 saves one after every epoch", least=0
    )
