"""Validates the user's settings by group, and resolves the method."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.config.evaluation import EvaluationSettings
from dclmdb_ext.config.fitting import FitSettings
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.split import Split
from dclmdb_ext.methods import METHODS, BaseMethod, find_method
from dclmdb_ext.runtime.errors import InputError

_AUTO_METHODS = ("blend", "dclmdb")  # in order of preference, which an intervened split reverses
_SHARED_FIELDS = (
    DataSettings.get_fields() | EvaluationSettings.get_fields() | RuntimeSettings.get_fields()
)


class MethodConfig(NamedTuple):
    method: type[BaseMethod]
    settings: FitSettings  # defaults that depend on the data's size are still None


def select_method_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `values` that are set and are method settings."""
    return {name: x for name, x in values.items() if name not in _SHARED_FIELDS and x is not None}


class FitConfig:
    """All settings of a fit. They are validated at once, before any data is read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.data = DataSettings.from_mapping(values)
        self.evaluation = EvaluationSettings.from_mapping(values)
        self.runtime = RuntimeSettings.from_mapping(values)
        self.method_settings = select_method_settings(values)
        if (name := self.method_settings.pop("method", FitSettings().method)) != "auto":
            self._methods = [find_method(name)]
        else:
            methods = [METHODS[name] for name in _AUTO_METHODS]
            self._methods = [
                x for x in methods if _accepts_settings(x, self.method_settings)
            ] or methods[:1]
        self.seed = self._methods[0].build_settings(self.method_settings).seed

    def check_sharding(self, rank_count: int) -> None:
        """Raise InputError if these settings need a single process, and `rank_count` is above 1."""
        if rank_count == 1:
            return
        if self.data.context_columns:
            raise InputError(f"`context_columns` needs one process, got {rank_count} ranks")
        for method in self._methods:
            if not method.supports_sharding(
                settings := method.build_settings(self.method_settings)
            ):
                parts = (getattr(settings, name, None) for name in ("method", "base", "backbone"))
                raise InputError(
                    f"{' on '.join(filter(None, parts))} trains in one process only, got "
                    f"{rank_count} ranks; torchrun requires a sequence model, or a gradient method "
                    "with `backbone='mf'` and the default recipe, or blend on one of those with no "
                    "custom component"
                )

    def resolve_method(self, split: Split) -> MethodConfig:
        """Return the method for `split`, with its settings."""
        return configure_method(
            split, self._methods[-1 if split.is_intervened else 0], self.method_settings
        )


def _accepts_settings(method: type[BaseMethod], values: Mapping[str, Any]) -> bool:
    try:
        return method.get_setting_names(values) >= values.keys()
    except ValueError:  # a value is invalid for this method, such as an unsupported backbone
        return False


def configure_method(
    split: Split, method: type[BaseMethod], values: Mapping[str, Any]
) -> MethodConfig:
    """Add the method's defaults for the split type. An intervened split is already balanced."""
    defaults = {"dial": method.default_dial, "goal": method.default_goal, "refit": True}
    if split.is_intervened:
        defaults = {"dial": method.intervened_dial, "goal": "logged", "refit": False}
    elif split.event_log.propensities is not None and issubclass(method, METHODS["blend"]):
        defaults["dial"] = 0.0  # the randomised impressions determine the weight of popularity
    return MethodConfig(method, method.build_settings(defaults | dict(values)))
