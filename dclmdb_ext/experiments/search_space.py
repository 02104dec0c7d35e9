"""Builds a method's hyperparameter search space around its default settings."""

import math
from collections.abc import Collection

from dclmdb_ext.config.declare import SettingGroup
from dclmdb_ext.evaluation.search import SearchSpace
from dclmdb_ext.methods import BaseMethod


def build_search_space(
    method: type[BaseMethod], fixed_names: Collection[str], defaults: SettingGroup
) -> SearchSpace:
    """Returns the space that `method.search_factors` and `method.search_choices` declare.

    Args:
        method: The method to tune.
        fixed_names: The settings that the user gave, which are not searched.
        defaults: The method's completed settings. A range is centred on its default, so a
            setting whose default is 0 is not searched.
    """
    ranges, declared = {}, defaults.get_fields()
    for name, factor in method.search_factors.items():
        if name not in fixed_names and (default := getattr(defaults, name, None)):
            ranges[name] = (
                max(default / factor, declared[name].least or 0),
                min(default * factor, declared[name].most or math.inf),
            )
    choices = {
        name: values
        for name, values in method.search_choices.items()
        if name not in fixed_names and name in declared
    }
    return SearchSpace(choices, ranges)
