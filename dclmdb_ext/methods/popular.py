"""Non-personalised baselines: the most popular items and the trending items."""

from typing import Any

from dclmdb_ext.data.recency import choose_half_lives, compute_ages
from dclmdb_ext.methods import BaseMethod, Fitted, Job, register, setting
from dclmdb_ext.methods.families.grid_search import GridSearchMethod
from dclmdb_ext.retrieval.popularity import PopularityScorer


@register
class Popular(BaseMethod):
    name = "popular"
    default_dial = intervened_dial = 0.0

    @classmethod
    def supports_sharding(cls, settings: Any) -> bool:
        return True

    def fit(self, job: Job) -> Fitted:
        return Fitted(PopularityScorer.from_popularity(self.split.popularity))


class HalfLifeSettings(GridSearchMethod.Settings):
    """The settings of the methods that rank by time-decayed counts."""

    half_life: float = setting(
        None,
        "the age at which a positive counts half, in days or else in the times' own unit "
        "(default: chosen on validation)",
        least=1e-9,
    )


@register
class Trending(GridSearchMethod["Trending.Settings"]):
    """Ranks by time-decayed popularity. Without timestamps, it is equivalent to `popular`."""

    name = "trending"
    default_dial = intervened_dial = 0.0

    class Settings(HalfLifeSettings):
        pass

    @classmethod
    def supports_sharding(cls, settings: Any) -> bool:
        return True

    def get_search_grid(self) -> dict[str, list[Any]]:
        if (times := self.split.sampled_times) is None:
            return {"half_life": [1.0]}
        return {"half_life": choose_half_lives(compute_ages(times), 12)[::-1].tolist()}

    def fit_scorer(self, settings: Settings, job: Job) -> PopularityScorer:
        return PopularityScorer.from_trend(self.split, settings.half_life)
