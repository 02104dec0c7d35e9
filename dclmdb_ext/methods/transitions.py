"""A sequential baseline that ranks items by transition counts from the user's latest items."""

from typing import Any

from dclmdb_ext.features.transitions import TransitionTable
from dclmdb_ext.methods import Job, register, setting
from dclmdb_ext.methods.families.grid_search import GridSearchMethod
from dclmdb_ext.retrieval.transitions import TransitionScorer


@register
class Transitions(GridSearchMethod["Transitions.Settings"]):
    """Ranks by item transitions. `window=1` with `decay=0` is a first-order Markov chain."""

    name = "transitions"

    class Settings(GridSearchMethod.Settings):
        window: int = setting(
            None,
            "an item that follows another within this many events counts, by the inverse of "
            "their distance (default: chosen on validation)",
            least=1,
            most=100,
        )
        decay: float = setting(
            None,
            "the weight of each of a user's last eight items, relative to the next "
            "(default: chosen on validation)",
            least=0,
            most=1,
        )

    _table: TransitionTable | None = None

    def get_search_grid(self) -> dict[str, list[Any]]:
        return {"decay": [0.0, 0.3, 0.6, 0.9], "window": [1, 3, 10]}

    def fit_scorer(self, settings: Settings, job: Job) -> TransitionScorer:
        if self._table is None or self._table.window != settings.window:
            self._table = TransitionTable.from_dataset(self.split, settings.window)
        return TransitionScorer.from_dataset(self.split, self._table, settings.decay)
