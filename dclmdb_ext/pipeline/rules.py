"""Sets and validates a model's standing rules, and retires items missing from a catalogue."""

import dataclasses
import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dclmdb_ext.data.baskets import find_baskets
from dclmdb_ext.data.catalogue import Catalogue
from dclmdb_ext.data.fees import find_fees
from dclmdb_ext.data.ids import IdIndex, append_ids
from dclmdb_ext.inference.catalogue_index import CatalogueIndex
from dclmdb_ext.inference.model import Model
from dclmdb_ext.inference.options import RULE_NAMES, parse_options
from dclmdb_ext.persistence.model_file import read_stored_rules
from dclmdb_ext.runtime.errors import InputError, warn

if TYPE_CHECKING:
    from dclmdb_ext.data.split import Split

RuleSource = str | os.PathLike[str] | Mapping[str, Any]
_MAX_FEE_ROW_COUNT = 1_000_000


def load_rules(source: RuleSource) -> str:
    """Validate the rules in a TOML file or a mapping, and return them as JSON for `Model.rules`.

    Raises:
        InputError: If the file cannot be read, or a rule is unknown or invalid.
    """
    if isinstance(source, Mapping):
        rules = parse_options(source, RULE_NAMES)
        return json.dumps(rules, default=str, sort_keys=True)
    if not isinstance(source, str | os.PathLike) or not Path(source).expanduser().exists():
        raise InputError(f"`rules` must be a TOML file or a mapping, got {str(source)[:200]!r}")
    try:
        return load_rules(tomllib.loads(Path(source).expanduser().read_text("utf-8-sig")))
    # The names in the message are TOML keys, so they must not be rewritten as flags.
    except ValueError as error:
        raise InputError(f"{source}: {str(error).replace('`', '')}") from None


def check_rules(rules: str | None, catalogue: Catalogue | None) -> None:
    """Raise InputError if a condition in `rules` is invalid for the columns of `catalogue`."""
    options, index = json.loads(rules or "{}"), CatalogueIndex(catalogue, warn)
    try:
        index.match_items("where", options.get("where", {}))
        for boost in options.get("boost", ()):
            index.match_items("boost", boost.get("where", {}))
    except InputError as error:
        message = str(error).replace("`where`", "where").replace("`boost`", "boost")
        raise InputError(f"the standing rule {message}; or replace the `rules`") from None


def replace_rules(model: Model, rules: str) -> Model:
    """Return `model` with `rules`, the JSON from `load_rules`. Warns about unknown item ids.

    Raises:
        InputError: If a condition is invalid for the catalogue.
    """
    check_rules(rules, model.catalogue)
    options, index = json.loads(rules), IdIndex(model.catalogue_ids, "item")
    boosted = [item for boost in options.get("boost", ()) for item in boost.get("items", ())]
    ids_by_rule = {name: options.get(name, ()) for name in ("allow", "deny")} | {"boost": boosted}
    for name, ids in ids_by_rule.items():
        if unknown := [str(item) for item in ids if index.find_index(item) < 0]:
            warn(
                f"{len(unknown):,} of the {len(ids):,} items in the standing rule {name} are "
                f"unknown so far, such as {unknown[0]!r}"
            )
    return dataclasses.replace(model, rules=rules)


def describe_rules(model: Model) -> str:
    """Return a one-sentence summary of the standing rules, with long lists truncated."""
    parts = [f"{x} {json.dumps(value)}" for x, value in json.loads(model.rules or "{}").items()]
    parts = [part if len(part) <= 200 else f"{part[:197]}..." for part in parts]
    return f"The standing rules are: {'; '.join(parts) or 'none'}."


def inherit_rules(model: Model, path: Path) -> Model:
    """Return `model` with any unset rules and retired items inherited from the file at `path`.

    Raises:
        InputError: If those rules are invalid for the catalogue of `model`.
    """
    rules, retired_ids = read_stored_rules(path)
    if model.rules is None and rules is not None:
        check_rules(rules, model.catalogue)
        model = dataclasses.replace(model, rules=rules)
    if model.retired_item_ids is None and retired_ids is not None:
        model = dataclasses.replace(model, retired_item_ids=retired_ids)
    return model


def retire_missing_items(model: Model, listed_ids: np.ndarray) -> tuple[Model, str]:
    """Return `model` with its retired items set to those not in `listed_ids`, and a user note."""
    ids = model.catalogue_ids
    is_missing = ~np.isin(np.arange(len(ids)), append_ids(ids, listed_ids)[1])
    note = f"Retired {is_missing.sum():,} of {len(ids):,} items, which the catalogue lacks."
    return dataclasses.replace(model, retired_item_ids=ids[is_missing]), note


def check_fit_rules(split: "Split", rules: str | None, items_complete: bool) -> None:
    """Raise InputError before a fit for any input that `apply_fit_rules` would reject later."""
    if items_complete and split.catalogue is None:
        raise InputError("`items_complete` needs a catalogue in `items`")
    if rules:
        catalogue = split.catalogue or Catalogue(split.item_ids, {})
        check_rules(rules, catalogue.fill_missing_titles(split.item_ids, split.titles))


def apply_fit_rules(
    model: Model, split: "Split", rules: str | None, items_complete: bool
) -> tuple[Model, list[str]]:
    """Return a newly fitted model with `rules` and its retired items, and notes for the user."""
    notes = []
    if rules is not None:
        model = replace_rules(model, rules)
        notes.append(describe_rules(model))
    if items_complete and split.catalogue:
        model, note = retire_missing_items(model, split.catalogue.ids)
        notes.append(note)
    return model, notes


def describe_fees(model: Model) -> list[str]:
    """Return a note for each detected fee item (e.g. postage) that is not denied or retired."""
    log, preprocessing = model.event_log, model.preprocessing
    if log is None or preprocessing is None or preprocessing.feedback == "rating":
        return []
    if (baskets := find_baskets(log, preprocessing, _MAX_FEE_ROW_COUNT)) is None:
        return []
    if not (fees := find_fees(baskets, model.shape[1])):
        return []
    denied = json.loads(model.rules or "{}").get("deny", [])
    retired = [] if model.retired_item_ids is None else model.retired_item_ids.tolist()
    barred = IdIndex(model.item_ids, "item").find_indices(denied + retired, missing_ok=True)
    notes, titles = [], model.titles
    for fee in (fee for fee in fees if fee.item not in barred):
        item_id, group = str(model.item_ids[fee.item]), "all orders"
        if fee.context is None:
            group = f"the other orders of its {fee.user_count:,} regular buyers"
        elif fee.context >= 0:
            group = f"the orders from {', '.join(map(repr, preprocessing.contexts[fee.context]))}"
        title = "" if titles is None or not titles[fee.item] else f" ({titles[fee.item]!r})"
        deny = f"deny = [{json.dumps(item_id)}]"
        notes.append(
            f"Item {item_id!r}{title} looks like a fee and not a product: it is in {fee.share:.0%} "
            f"of {group}. To keep it out of all lists, write {deny} in a file and pass it as "
            f"`rules` to an update, or call set_rules({deny.replace(' = ', '=')}) in Python."
        )
    return notes
