"""Validation of declared settings."""

import dataclasses
import math
import pathlib
import subprocess
import sys
import types

import numpy as np
import pytest

from dclmdb_ext.config.declare import SettingGroup, setting
from dclmdb_ext.runtime.errors import InputError


class ExampleSettings(SettingGroup):
    count: int = setting(2, least=1, most=8)
    rate: float = setting(1, least=0)
    dial: float | str | None = setting(None, choices=["auto"], most=5)
    mode: str = setting("fast", choices=["fast", "exact"])
    label: str = setting("")
    enabled: bool = setting(True)
    weights: dict[str, float] | None = setting(None)
    path: pathlib.Path | None = setting(None)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("count", np.int16(8), 8),
        ("rate", 3, 3.0),
        ("rate", np.float32(0.5), 0.5),
        ("dial", "auto", "auto"),
        ("dial", -2, -2.0),
        ("dial", None, None),
        ("mode", np.str_("exact"), "exact"),
        ("label", np.str_("x"), "x"),
        ("weights", types.MappingProxyType({"buy": 4}), {"buy": 4}),
        ("path", pathlib.Path("a"), pathlib.Path("a")),
    ],
)
def test_valid_values_are_converted_to_declared_type(name, value, expected):
    actual = getattr(ExampleSettings(**{name: value}), name)
    assert (actual, type(actual)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("name", "value", "requirement"),
    [
        ("count", 0, "at least 1"),
        ("count", 10**30, "at most 8"),
        ("count", 2.0, "of type int"),
        ("count", True, "of type int"),
        ("count", "2", "of type int"),
        ("count", None, "of type int"),
        ("rate", math.nan, "finite"),
        ("rate", math.inf, "finite"),
        ("rate", True, "of type float"),
        ("dial", 6, "at most 5"),
        ("dial", "high", "of type float or 'auto'"),
        ("mode", "slow", "one of fast, exact"),
        ("mode", ["fast"], "one of fast, exact"),
        ("label", b"x", "of type str"),
        ("enabled", 1, "of type bool"),
        ("weights", [("buy", 4)], "of type dict"),
    ],
)
def test_errors_name_keyword_and_value(name, value, requirement):
    with pytest.raises(InputError) as error:
        ExampleSettings(**{name: value})
    assert str(error.value) == f"`{name}` must be {requirement}, got {value!r}"


def test_defaults_are_converted_and_settings_are_immutable():
    settings = ExampleSettings()
    assert type(settings.rate) is float
    with pytest.raises(dataclasses.FrozenInstanceError):
        settings.count = 3


def test_help_and_inference_do_not_import_pydantic():
    model = pathlib.Path(__file__).parents[1] / "model" / "format_2" / "blend_tested.safetensors"
    script = f"""
import contextlib, sys
from dclmdb_ext import Recommender, __main__

sys.argv = ["dclmdb", "--help"]
with contextlib.suppress(SystemExit):
    __main__.main()
assert len(Recommender.load({str(model)!r}).recommend(k=3))
assert "pydantic" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
