"""Assigns users to two models, and compares the outcomes of the two groups."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dclmdb_ext.persistence.store.records import MICROSECONDS_PER_SECOND, LoggedList, StoredEvent
from dclmdb_ext.pipeline.impressions import ATTRIBUTION_SECONDS, mark_clicks
from dclmdb_ext.runtime.errors import InputError

CONTROL, CHALLENGER = VARIANTS = "control", "challenger"


class Difference(NamedTuple):
    """One metric in both groups, with the 95% interval of challenger minus control."""

    control: float
    challenger: float
    difference: float
    low: float
    high: float


class ExperimentResult(NamedTuple):
    experiment: str
    user_counts: dict[str, int]
    list_counts: dict[str, int]
    metrics: dict[str, Difference]
    switched_user_count: int  # users excluded because a new challenger share changed their group


def assign_variant(experiment: str, user_id: str, challenger_share: float) -> str:
    """Returns the user's variant, which is the same in every process and on every host."""
    digest = hashlib.sha256(f"{experiment}\0{user_id}".encode(errors="replace")).digest()
    return CHALLENGER if int.from_bytes(digest[:8]) < challenger_share * 2**64 else CONTROL


def compare_variants(
    lists: Sequence[LoggedList], positives: Sequence[StoredEvent], experiment: str | None
) -> ExperimentResult:
    """Compares the groups of an experiment. The unit of analysis is the user, as in randomisation.

    Args:
        lists: All logged lists, oldest first.
        positives: All views, likes and purchases.
        experiment: The experiment's name. The default is the latest one.

    Raises:
        InputError: If there is no such experiment, or a group has fewer than two users.
    """
    names = list(dict.fromkeys(x.experiment for x in reversed(lists) if x.experiment))
    experiment = experiment or next(iter(names), "")
    if experiment not in names:
        raise InputError(
            f"unknown `experiment` {experiment!r}; the event store has only {', '.join(names)}"
            if names
            else "the store has no lists of an experiment; serve with a `challenger` to log them"
        )
    totals = _sum_by_user(lists, positives, experiment)
    groups = {name: [x for x in totals.values() if x.variants == {name}] for name in VARIANTS}
    user_counts = {name: len(group) for name, group in groups.items()}
    if min(user_counts.values()) < 2:
        raise InputError(f"each group of {experiment!r} needs at least 2 users, got {user_counts}")
    ratios = {
        "clicks per impression": lambda x: (x.click_count, x.impression_count),
        "share of users with a click": lambda x: (x.click_count > 0, 1),
        "positive events per user": lambda x: (x.event_count, 1),
    }
    return ExperimentResult(
        experiment,
        user_counts,
        {name: sum(x.list_count for x in group) for name, group in groups.items()},
        {
            label: _compare_ratios(*(np.array(list(map(get_pair, x))) for x in groups.values()))
            for label, get_pair in ratios.items()
        },
        len(totals) - sum(user_counts.values()),
    )


class _UserTotals:
    def __init__(self, first_time: int) -> None:
        self.first_time, self.variants = first_time, set[str | None]()
        self.list_count = self.impression_count = self.click_count = self.event_count = 0


def _sum_by_user(
    lists: Sequence[LoggedList], positives: Sequence[StoredEvent], experiment: str
) -> dict[str, _UserTotals]:
    clicks, start, end_time = mark_clicks(lists, positives).tolist(), 0, 0
    totals: dict[str, _UserTotals] = {}
    for logged in lists:
        stop = start + len(logged.items)
        if logged.experiment == experiment and logged.user_id is not None:
            user = totals.setdefault(logged.user_id, _UserTotals(logged.time))
            user.variants.add(logged.variant)
            user.list_count += 1
            user.impression_count += len(logged.items)
            user.click_count += sum(clicks[start:stop])
            end_time = logged.time + ATTRIBUTION_SECONDS * MICROSECONDS_PER_SECOND
        start = stop
    for event in positives:
        if (total := totals.get(event.user_id)) and total.first_time < event.sequence <= end_time:
            total.event_count += 1
    return totals


def _compare_ratios(control: np.ndarray, challenger: np.ndarray) -> Difference:
    """Compares ratios of [users, 2] sums with the delta method and a t interval."""
    from scipy import stats

    ratios, variance = [], 0.0
    for numerators, denominators in (control.T, challenger.T):
        total, count = max(denominators.sum(), 1), len(numerators)
        ratios.append(ratio := float(numerators.sum() / total))
        # Adding 1 to the squared residuals prevents a zero-width interval when there are no clicks.
        squares = np.square(numerators - ratio * denominators).sum() + 1
        variance += count / (count - 1) * squares / total**2
    margin = float(stats.t.ppf(0.975, min(len(control), len(challenger)) - 1) * variance**0.5)
    difference = ratios[1] - ratios[0]
    return Difference(ratios[0], ratios[1], difference, difference - margin, difference + margin)
