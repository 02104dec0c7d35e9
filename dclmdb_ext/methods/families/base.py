"""The base class of all methods, and the method registry."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from scipy.sparse import csr_array

from dclmdb_ext.config.declare import SettingGroup, merge_groups
from dclmdb_ext.config.fitting import FitSettings
from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.plugins import import_user_module
from dclmdb_ext.training.job import Fitted, Job


class BaseMethod[S: FitSettings]:
    """An algorithm that fits a scorer to training data.

    The optional type argument is the type of `self.settings`, for type checkers.

    Args:
        settings: An instance of `Settings`, with its defaults resolved.
        split: The training data.
        device: The training device.

    Attributes:
        name: The value of the `method` setting that selects this class.
        search_factors: `tune` and `compare` search each of these settings between its default
            divided by the factor and its default multiplied by the factor.
        search_choices: The values that `tune` and `compare` try for each of these settings.
    """

    name: ClassVar[str]
    default_dial: ClassVar[float | str] = "auto"  # the default dial on an ordinary split
    intervened_dial: ClassVar[float | str] = "auto"  # the default dial on an intervened split
    default_goal: ClassVar[str] = "both"
    dial_offsets: ClassVar[tuple[float, ...]] = (1.0,)  # candidates for c in log(popularity + c)
    search_factors: ClassVar[Mapping[str, float]] = {}
    search_choices: ClassVar[Mapping[str, Sequence[Any]]] = {}

    class Settings(FitSettings):
        """A subclass adds fields with `setting`. Each becomes a flag and a keyword."""

    def __init__(self, settings: S, split: Dataset, device: torch.device) -> None:
        self.settings, self.split, self.device = settings, split, device

    def fit(self, job: Job) -> Fitted:
        """Trains on `self.split`.

        Args:
            job: The runtime settings, the validation callback and, in a refit, the first fit.

        Returns:
            The scorer, with any training history and selected hyperparameters.
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement fit")

    @classmethod
    def defaults(cls, settings: S, train: csr_array) -> dict[str, Any]:
        """Computes data-dependent defaults.

        Args:
            settings: The user's settings, in which unset values are None.
            train: The [users, items] training matrix.

        Returns:
            Values by setting name. Each applies only if that setting is None.
        """
        return {}

    @classmethod
    def needs_validation(cls, settings: S) -> bool:
        """Returns whether the method selects anything besides the dial on validation data."""
        return False

    @classmethod
    def supports_sharding(cls, settings: S) -> bool:
        """Returns whether `fit` combines the shards of all ranks in `split.process_group`."""
        return False

    @classmethod
    def get_setting_groups(cls, values: Mapping[str, Any] | None) -> list[type[SettingGroup]]:
        """Returns the settings classes that apply given `values`, or every class for None."""
        return [cls.Settings]

    @classmethod
    def get_setting_names(cls, values: Mapping[str, Any]) -> set[str]:
        """Returns the names of the settings that apply given `values`."""
        return {name for group in cls.get_setting_groups(values) for name in group.get_fields()}

    @classmethod
    def build_settings(cls, values: Mapping[str, Any]) -> S:
        """Builds the method's settings.

        Args:
            values: The user's settings, by name.

        Returns:
            Validated settings, in which data-dependent defaults are still None.

        Raises:
            InputError: If a name is unknown or a value is invalid.
        """
        names = cls.get_setting_names(values)
        if unknown := [name for name in values if name not in names]:
            raise InputError(
                f"unknown setting {unknown[0]!r} for the method {cls.name}, which has "
                + ", ".join(f"`{name}`" for name in sorted(names))
            )
        groups: list[type] = [*cls.get_setting_groups(values)]
        return merge_groups(*groups)(**{**values, "method": cls.name})

    @classmethod
    def resolve_defaults(cls, settings: S, train: csr_array) -> S:
        """Returns `settings` with each None replaced by its value from `defaults`."""
        defaults = cls.defaults(settings, train).items()
        return settings.replace(
            **{name: value for name, value in defaults if getattr(settings, name, 0) is None}
        )


METHODS: dict[str, type[BaseMethod]] = {}


def register[M: type[BaseMethod]](method: M) -> M:
    """Class decorator that makes a method available by name.

    Args:
        method: The class. It is registered under the `name` that it defines, or its class name.

    Returns:
        The same class.
    """
    method.name = vars(method).get("name", method.__name__)
    METHODS[method.name] = method
    return method


def find_method(name: object) -> type[BaseMethod]:
    """Looks up a method, and registers it if it is new.

    Args:
        name: A registered name, a class, or "module:Class", which imports the module.

    Returns:
        The method's class.

    Raises:
        InputError: If there is no such method.
    """
    if isinstance(name, str) and ":" in name:
        name = _import_method(name)
    if isinstance(name, type) and issubclass(name, BaseMethod):
        return register(name)
    if not isinstance(name, str) or name not in METHODS:
        known = ", ".join(sorted(METHODS))
        raise InputError(f"`method` must be one of auto, {known} or module:Class, got {name!r}")
    return METHODS[name]


def _import_method(reference: str) -> object:
    module_name, _, class_name = reference.partition(":")
    module = import_user_module(module_name, f"the method {reference!r}")
    if not hasattr(module, class_name):
        raise InputError(
            f"the method {reference!r} is missing: {module_name} has no class {class_name!r}"
        )
    return getattr(module, class_name)
