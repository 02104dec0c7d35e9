"""Applies the standing rules and a request's options to a ranking.

`compute_offsets` returns the score offsets from filters and boosts, and `select_page` is the final
stage, which orders the ranked items and selects the requested page.
"""

import functools
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dclmdb_ext.data.ids import IdIndex, Ids, to_id_list
from dclmdb_ext.inference.catalogue_index import CatalogueIndex
from dclmdb_ext.inference.item_directions import compute_catalogue_directions
from dclmdb_ext.inference.list_builder import (
    Diversity,
    ListBuilder,
    OwnedItems,
    Quota,
    ScoredItems,
    compute_diversity_penalty,
)
from dclmdb_ext.inference.model import Model
from dclmdb_ext.inference.options import OPTIONS, RequestOptions
from dclmdb_ext.inference.rankings import NO_ITEMS, Ranking
from dclmdb_ext.model.base_scorer import BaseScorer, Dial
from dclmdb_ext.model.components import FIRST_BLOCK_SIZE
from dclmdb_ext.model.lazy_bias import Bias, LazyBias, Term, exclude_items, filter_bias
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.runtime.errors import UnknownIdError

_BARRED = np.float32(-np.inf)


class ItemOffsets(NamedTuple):
    """Per-item score adjustments from rules and options. None means no adjustment."""

    is_allowed: np.ndarray | None = None  # [items] bool
    boosts: Bias | None = None  # [items] float32, in log odds

    def add_to(self, bias: Bias, boost_scale: float = 1.0) -> Bias:
        """Return the [1, items] `bias` plus the boosts, with -inf for the excluded items."""
        if self.boosts is not None:
            bias = bias + (self.boosts if boost_scale == 1 else boost_scale * self.boosts)
        return filter_bias(bias, self.is_allowed)


class ResolvedOptions(NamedTuple):
    """A request's options, with its ids and columns looked up once for all of its queries."""

    offsets: ItemOffsets
    pins: np.ndarray  # the pinned items that `offsets` does not exclude
    quotas: list[Quota]
    max_repeats: int | None
    diversity: float
    offset: int
    dial: float | None


class Reranker:
    def __init__(
        self,
        model: Model,
        scorer: BaseScorer,
        item_index: IdIndex,
        backend: SearchBackend,
        warn: Callable[[str], None],
    ) -> None:
        self._model, self._scorer, self._item_index, self._warn = model, scorer, item_index, warn
        self.catalogue_index = CatalogueIndex(model.catalogue, warn)
        self._dial_bias = backend.wrap_bias(scorer.compute_bias(model.dial)[None])
        self.rule_offsets = ItemOffsets()
        if model.retired_item_ids is not None and len(model.retired_item_ids):
            self.rule_offsets = ItemOffsets(~self._mark_items(model.retired_item_ids, None))
        self.rule_offsets = self.compute_offsets(json.loads(model.rules or "{}"), are_rules=True)
        self.default_bias = self.rule_offsets.add_to(self._dial_bias)
        self._default_options = ResolvedOptions(self.rule_offsets, NO_ITEMS, [], None, 0, 0, None)
        self.has_boosts = self.rule_offsets.boosts is not None

    @functools.cached_property
    def directions(self) -> np.ndarray:
        """The [items, d] vectors that `diversity` compares."""
        return compute_catalogue_directions(self._model)

    def resolve_dial(self, gamma: float | None) -> Dial:
        """Return the model's dial set to `gamma`. Raises InputError if `gamma` is out of range."""
        dial = self._model.dial
        return dial if gamma is None else dial._replace(gamma=OPTIONS["dial"].parse("dial", gamma))

    def compute_dial_bias(self, gamma: float | None) -> Bias:
        """Return the [1, items] prior minus the dial's term."""
        if gamma is None:
            return self._dial_bias
        dial, bias = self.resolve_dial(gamma), self._dial_bias
        if not isinstance(bias, LazyBias):
            return self._scorer.compute_bias(dial)[None]
        return bias + (dial.gamma - self._model.dial.gamma) * self._dial_slopes

    @functools.cached_property
    def _dial_slopes(self) -> LazyBias:
        """The slope of the bias, which is a linear function of the dial's `gamma`."""
        high, low = (
            self._scorer.compute_bias(self.resolve_dial(None)._replace(gamma=x)) for x in (1, 0)
        )
        return LazyBias.from_column(high - low)

    def compute_bias(self, gamma: float | None) -> Bias:
        """Return `compute_dial_bias` plus the standing boosts, without applying any filter."""
        return ItemOffsets(None, self.rule_offsets.boosts).add_to(self.compute_dial_bias(gamma))

    def compute_offsets(self, options: RequestOptions, are_rules: bool = False) -> ItemOffsets:
        """Combine the standing rules with the filters and boosts in `options`.

        Args:
            options: Parsed options.
            are_rules: If true, unknown ids are not reported, because a standing rule may name an
                item that is not yet on sale.

        Raises:
            InputError: If a condition is invalid for the catalogue.
            UnknownIdError: If no item of a request's `allow` is known.
        """
        values: dict[str, Any] = dict(options)
        is_allowed, boosts = self.rule_offsets
        masks = [] if is_allowed is None else [is_allowed]
        if "allow" in values:
            masks.append(self._mark_items(values["allow"], None if are_rules else "allow list"))
        if "deny" in values:
            masks.append(~self._mark_items(values["deny"], None if are_rules else "deny list"))
        if "where" in values:
            masks += self.catalogue_index.match_items("where", values["where"])
        for boost in values.get("boost", ()):
            matches = self.catalogue_index.match_items("boost", boost.get("where", {}))
            if "items" in boost:
                matches.append(self._mark_items(boost["items"], None if are_rules else "boost"))
            if matches:
                mask, weight = functools.reduce(np.logical_and, matches), math.log(boost["factor"])
                term: Bias = LazyBias(mask.shape, (), (Term(weight, mask),))
                if not isinstance(self._dial_bias, LazyBias):
                    term = mask * np.float32(weight)
                boosts = term if boosts is None else boosts + term
        return ItemOffsets(functools.reduce(np.logical_and, masks) if masks else None, boosts)

    def _mark_items(self, ids: Ids, description: str | None) -> np.ndarray:
        if description is None:
            indices = self._item_index.find_indices(ids, missing_ok=True)
        else:
            indices = self.find_known_items(ids, description, description == "allow list")
        mask = np.zeros(self._dial_bias.shape[1] + 1, bool)  # an unknown id sets the last entry
        mask[indices] = True
        return mask[:-1]

    def find_known_items(self, ids: Ids, description: str, is_required: bool = False) -> np.ndarray:
        """Return each id's index, with -1 and a warning for unknown ids.

        Raises:
            UnknownIdError: If `is_required`, and none of the ids is known.
        """
        indices = self._item_index.find_indices(ids := to_id_list(ids), missing_ok=True)
        if -1 not in (index_list := indices.tolist()):
            return indices
        example, unknown_count = f"such as {str(ids[index_list.index(-1)])!r}", index_list.count(-1)
        if unknown_count < len(ids):
            self._warn(
                f"{unknown_count:,} of {len(ids):,} items are unknown in the {description}, "
                f"{example}"
            )
            return indices
        message = f"the model knows none of the items in the {description}, {example}"
        if is_required:
            raise UnknownIdError(message)
        self._warn(f"{message}, so it counts as empty")
        return indices

    def resolve_options(self, options: RequestOptions) -> ResolvedOptions:
        """Resolve the ids and columns of parsed `options`. Raises like `compute_offsets`."""
        if not options:
            return self._default_options
        offsets, pins = self.compute_offsets(options), NO_ITEMS
        if options.get("pin"):
            indices = self.find_known_items(options["pin"], "pin list").tolist()
            pins = np.array([index for index in dict.fromkeys(indices) if index >= 0], np.int64)
            pins = pins if offsets.is_allowed is None else pins[offsets.is_allowed[pins]]
        quotas = [
            Quota(self.catalogue_index.find_column("max_per", name), max_count)
            for name, max_count in (options.get("max_per") or {}).items()
        ]
        diversity, offset = options.get("diversity") or 0, options.get("offset") or 0
        max_repeats, dial = options.get("max_repeats"), options.get("dial")
        return ResolvedOptions(offsets, pins, quotas, max_repeats, diversity, offset, dial)

    def select_page(
        self, ranking: Ranking, bias: Bias, k: int, options: ResolvedOptions
    ) -> ScoredItems:
        """Return one page of each query's list: `k` items starting at `options.offset`.

        Args:
            ranking: Ranks the items for some queries.
            bias: [1, items], to which `options.offsets` has been added.
            k: The length of a page, at most the number of items.
            options: The request's options.

        Returns:
            [queries, n] items and scores, with 1 <= n <= k. A short page is padded with item -1.
        """
        item_count, start = bias.shape[1], options.offset
        if start >= item_count:
            bias = filter_bias(bias, np.zeros(item_count, bool))
            start, k, options = 0, 1, self._default_options
        length = min(start + k, item_count)
        if options.quotas or options.diversity or options.max_repeats or len(options.pins):
            items, scores = self._build_lists(ranking, bias, length, options)
        else:
            (scores,), (items,) = ranking.rank_items(bias, length)
        return ScoredItems(items[:, start:], scores[:, start:])

    def _build_lists(
        self, ranking: Ranking, bias: Bias, length: int, options: ResolvedOptions
    ) -> ScoredItems:
        unpinned_bias, diversity = bias, None
        if len(options.pins):
            unpinned_bias = exclude_items(bias, options.pins)
        if options.diversity:
            penalty = compute_diversity_penalty(options.diversity) * ranking.temperature
            diversity = Diversity(self.directions, penalty)
        first = ranking.rank_items(unpinned_bias, min(FIRST_BLOCK_SIZE, bias.shape[1]))
        items = np.full((first.items.shape[1], length), -1)
        scores = np.full(items.shape, _BARRED)
        for row in range(len(items)):
            quotas = options.quotas
            if options.max_repeats is not None:
                owned_items = OwnedItems(ranking.get_owned_items(row))
                quotas = [*quotas, Quota(owned_items, options.max_repeats)]
            builder = ListBuilder(length, quotas, diversity)
            if len(pins := options.pins) and len(
                pins := pins[~np.isin(pins, ranking.get_named_items(row))]
            ):
                builder.append_in_order(ScoredItems(pins, ranking.score_items(row, pins, bias)))
            builder.append_ranked(
                ScoredItems(first.items[0, row], first.scores[0, row]).strip_padding(),
                unpinned_bias,
                functools.partial(_rank_block, ranking, row),
            )
            count = len(builder.items)
            items[row, :count], scores[row, :count] = builder.items, builder.scores
        return ScoredItems(items, scores)


def _rank_block(ranking: Ranking, row: int, bias: Bias, k: int) -> ScoredItems:
    result = ranking.rank_block(row, bias, k)
    return ScoredItems(result.items[0, 0], result.scores[0, 0]).strip_padding()
