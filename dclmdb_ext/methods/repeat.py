"""A baseline for logs with repeat purchases: each user's own items, by recency and frequency."""

from typing import Any

from dclmdb_ext.data.recency import choose_half_lives, compute_ages
from dclmdb_ext.methods import Job, register
from dclmdb_ext.methods.families.grid_search import GridSearchMethod
from dclmdb_ext.methods.popular import HalfLifeSettings
from dclmdb_ext.retrieval.repeats import RepeatScorer


@register
class Repeat(GridSearchMethod["Repeat.Settings"]):
    """Ranks the user's history items. Without `repeats`, it is equivalent to `popular`."""

    name = "repeat"
    default_goal = "logged"
    default_dial = intervened_dial = 0.0

    class Settings(HalfLifeSettings):
        pass

    @classmethod
    def supports_sharding(cls, settings: Any) -> bool:
        return True

    def get_search_grid(self) -> dict[str, list[Any]]:
        if (times := self.split.sampled_times) is None:
            return {"half_life": [1.0]}
        span = float(choose_half_lives(compute_ages(times), 2)[-1])
        return {"half_life": [span / 4**exponent for exponent in range(-1, 4)]}

    def fit_scorer(self, settings: Settings, job: Job) -> RepeatScorer:
        return RepeatScorer.from_dataset(self.split, settings.half_life)
