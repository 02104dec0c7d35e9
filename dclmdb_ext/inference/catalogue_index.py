"""Finds the items that meet conditions on the catalogue's typed columns."""

import collections
import contextlib
import datetime
import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from dclmdb_ext.data.catalogue import TAG_SEPARATOR, TITLE, Catalogue, normalize_tag
from dclmdb_ext.data.column_types import BOOLEAN_WORDS, ColumnType, infer_column
from dclmdb_ext.inference.cell_masks import CodeMasks, RankMasks
from dclmdb_ext.inference.conditions import Condition, Conditions, Scalar, format_value
from dclmdb_ext.runtime.errors import InputError

_COMPARISONS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
_DAY_SECONDS = 86_400
_EXAMPLES = {ColumnType.NUMBER: "12.5", ColumnType.DATE: "2024-03-01", ColumnType.BOOLEAN: "true"}


class ColumnIndex:
    """An inverted index of one catalogue column, with its values in the column's type."""

    def __init__(self, catalogue: Catalogue, name: str) -> None:
        self.name, self.column = name, infer_column(name, catalogue.columns[name])
        self._cells_by_tag = collections.defaultdict(list)
        for cell, tags in enumerate(self.column.tags):
            for tag in tags:
                self._cells_by_tag[tag].append(cell)

    def get_groups(self, item: int) -> list[str]:
        """Return the values of `item` in this column, as normalised strings."""
        return self.column.tags[self.column.codes[item]]

    def match_groups(self, tags: Iterable[str]) -> np.ndarray:
        """Return a mask of the items that have any of `tags`, as returned by `get_groups`."""
        return self._mark_items(self._match_tags(tags))

    def match_condition(self, option: str, condition: Condition) -> np.ndarray:
        """Return a mask of the items that meet every test in `condition`.

        Raises:
            InputError: If a value does not match the column's type. The message names `option`.
        """
        masks = []
        if bounds := {name: x for name, x in condition.items() if name in _COMPARISONS}:
            masks.append(self._match_bounds(option, bounds))
        if "in" in condition:
            masks.append(self._mark_items(self._match_values(option, condition["in"])))
        if "not" in condition:
            masks.append(~self._mark_items(self._match_values(option, condition["not"])))
        return functools.reduce(operator.and_, masks)

    @functools.cached_property
    def _code_masks(self) -> CodeMasks:
        return CodeMasks(self.column.codes, len(self.column.tags))

    def _mark_items(self, is_match: np.ndarray) -> np.ndarray:
        """Convert `is_match`, a mask of the column's distinct values, to an [items] mask."""
        return self._code_masks.build_mask(is_match)

    @functools.cached_property
    def _rank_masks(self) -> RankMasks | None:
        """The index for range filters, or None if the column is multi-valued."""
        cells = self.column.number_cells
        has_several = cells is None or (cells[1:] == cells[:-1]).any()
        return None if has_several else RankMasks(self.column.compute_row_means())

    def _match_tags(self, tags: Iterable[str]) -> np.ndarray:
        matches = np.zeros(len(self.column.tags), bool)
        matches[[cell for tag in tags for cell in self._cells_by_tag.get(tag, ())]] = True
        return matches

    def _mark_cells(self, is_match: np.ndarray) -> np.ndarray:
        """Return a mask of the distinct column values with a number that satisfies `is_match`."""
        matches = np.zeros(len(self.column.tags), bool)
        matches[np.compress(is_match, self.column.number_cells)] = True
        return matches

    def _match_values(self, option: str, values: list[Scalar]) -> np.ndarray:
        if self.name != TITLE:
            values = [part for value in values for part in _split_value(value)]
        tags = list(map(normalize_tag, values))
        for tag in tags:
            if tag.startswith(("<", ">", "=", "!=")) and tag not in self._cells_by_tag:
                raise InputError(
                    f"`{option}` has the value {format_value(tag)} for column {self.name!r}; write "
                    'a comparison as {"lte": 5}, or in a flag or a query string as price<=5'
                )
        matches = self._match_tags(tags)
        if (numbers := self.column.numbers) is None:
            return matches | self._match_tags(self._find_boolean_synonyms(tags))
        operands = collections.defaultdict(list)  # grouped by time resolution
        for value, tag in zip(values, tags, strict=True):
            if (operand := self._convert_value(value)) is not None:
                operands[self._get_resolution(value)].append(operand)
            elif tag not in self._cells_by_tag:
                raise self._build_type_error(option, value)
        for resolution, expected in operands.items():
            matches |= self._mark_cells(
                np.isin(_floor_to_resolution(numbers, resolution), expected)
            )
        return matches

    def _find_boolean_synonyms(self, tags: list[str]) -> list[str]:
        """Return boolean synonyms of `tags`, so that True matches "yes" in a text column."""
        booleans = {
            BOOLEAN_WORDS[tag]
            for tag in tags
            if tag in ("true", "false") or (tag in ("yes", "no") and tag not in self._cells_by_tag)
        }
        return [word for word, boolean in BOOLEAN_WORDS.items() if boolean in booleans]

    def _match_bounds(self, option: str, bounds: dict[str, Scalar]) -> np.ndarray:
        column = self.column
        if column.numbers is None:
            example = next((tags[0] for tags in column.tags if tags), "")
            raise InputError(
                f"`{option}` has a range filter on column {self.name!r}, which contains neither "
                "numbers nor dates: "
                f"{column.problem or f'it has codes or text, such as {example[:40]!r}'}"
            )
        tests = []
        for name, value in bounds.items():
            if (bound := self._convert_value(value)) is None:
                raise self._build_type_error(option, value)
            if (resolution := self._get_resolution(value)) and name in ("gt", "lte"):
                name, bound = "gte" if name == "gt" else "lt", bound + resolution
            tests.append((name, bound))
        if self._rank_masks:
            return self._rank_masks.build_mask(tests)
        masks = (_COMPARISONS[name](column.numbers, bound) for name, bound in tests)
        return self._mark_items(self._mark_cells(functools.reduce(operator.and_, masks)))

    def _convert_value(self, value: Scalar) -> float | None:
        """Return `value` on the scale of the column's numbers, or None if it is of another type."""
        with contextlib.suppress(ValueError, OverflowError):
            if self.column.type is ColumnType.DATE:
                moment = datetime.datetime.fromisoformat(str(value).strip())
                return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
            if isinstance(value, str) and (word := normalize_tag(value)) in BOOLEAN_WORDS:
                is_allowed = self.column.type is ColumnType.BOOLEAN or word.isdecimal()
                return BOOLEAN_WORDS[word] if is_allowed else None
            return None if math.isnan(number := float(value)) else number
        return None

    def _get_resolution(self, value: Scalar) -> int:
        """Return the comparison resolution. A date without a time of day matches the whole day."""
        is_date = self.column.type is ColumnType.DATE
        return _DAY_SECONDS if is_date and re.fullmatch(r"\s*[\d-]+\s*", str(value)) else 0

    def _build_type_error(self, option: str, value: Scalar) -> InputError:
        return InputError(
            f"`{option}` has {format_value(value)} for column {self.name!r}, which needs a "
            f"{self.column.type} such as {_EXAMPLES[self.column.type]}"
        )


def _split_value(value: Scalar) -> Sequence[Scalar]:
    """Split a multi-valued string such as `Comedy|Drama` on `TAG_SEPARATOR`."""
    if isinstance(value, str) and TAG_SEPARATOR in value:
        return [part for part in value.split(TAG_SEPARATOR) if part.strip()]
    return [value]


def _floor_to_resolution(numbers: np.ndarray, resolution: int) -> np.ndarray:
    return numbers // resolution * resolution if resolution else numbers


class CatalogueIndex:
    """Builds each column's index when a request first uses it."""

    def __init__(self, catalogue: Catalogue | None, warn: Callable[[str], None]) -> None:
        self._catalogue, self._warn = catalogue or Catalogue(np.zeros(0), {}), warn
        self._get_column = functools.cache(functools.partial(ColumnIndex, self._catalogue))

    def build_indexes(self) -> list[ColumnIndex]:
        """Return the indexes of all columns, building those that no request has used yet."""
        return list(map(self._get_column, self._catalogue.columns))

    def find_column(self, option: str, name: str) -> ColumnIndex:
        """Return the index of column `name`. Raises InputError, naming `option`, if unknown."""
        if (column := self._catalogue.find_column(name)) is None:
            names = ", ".join(map(repr, self._catalogue.columns))
            raise InputError(
                f"`{option}` names the column {format_value(name)}, but the model "
                + (f"has only {names}" if names else "has no catalogue; pass one as `items`")
            )
        return self._get_column(column)

    def match_items(self, option: str, where: Conditions) -> list[np.ndarray]:
        """Return, for each column of `where`, a mask of the items that meet its condition."""
        masks = []
        for name, condition in where.items():
            index = self.find_column(option, name)
            masks.append(index.match_condition(option, condition))
            if index.column.problem and not condition.keys().isdisjoint(_COMPARISONS):
                self._warn(f"in column {index.name!r}, {index.column.problem}, so no range has it")
        return masks
