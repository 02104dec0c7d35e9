"""The base class of methods that are fast enough to search their hyperparameters in `fit`."""

import math
from typing import Any

from dclmdb_ext.config.fitting import FitSettings
from dclmdb_ext.evaluation.search import CoordinateSearch, SearchSpace, run_search
from dclmdb_ext.methods.families.base import BaseMethod
from dclmdb_ext.model.base_scorer import BaseScorer
from dclmdb_ext.training.job import Fitted, Job


class GridSearchMethod[S: FitSettings](BaseMethod[S]):
    """Selects each setting that is None on validation data, by one pass of coordinate search."""

    default_goal = "safe"  # balanced recall is too noisy to select several hyperparameters

    def get_search_grid(self) -> dict[str, list[Any]]:
        """Returns each setting's sorted candidates. Without validation, the middle one is used."""
        raise NotImplementedError

    def fit_scorer(self, settings: S, job: Job) -> BaseScorer:
        """Fits a scorer with `settings`, in which every searched setting has a value."""
        raise NotImplementedError

    @classmethod
    def needs_validation(cls, settings: S) -> bool:
        searched = cls.Settings.get_fields().keys() - BaseMethod.Settings.get_fields().keys()
        return any(getattr(settings, name) is None for name in searched)

    def fit(self, job: Job) -> Fitted:
        grid = {
            name: x
            for name, x in self.get_search_grid().items()
            if getattr(self.settings, name) is None
        }
        choices = (
            job.earlier.choices
            if job.earlier
            else {name: x[len(x) // 2] for name, x in grid.items()}
        )
        scorers: dict[str, BaseScorer] = {}

        def evaluate_choices(parameters: dict[str, Any]) -> float:
            scorers["latest"] = self.fit_scorer(self.settings.replace(**parameters), job)
            return job.validate(scorers["latest"]) if job.validate and is_searched else 0.0

        is_searched = job.validate is not None and any(len(values) > 1 for values in grid.values())
        choices = run_search(
            CoordinateSearch(SearchSpace(choices=grid), choices),
            evaluate_choices,
            max_trials=math.inf if is_searched else 1,
            on_improvement=lambda trial: scorers.update(best=scorers["latest"]),
        ).best.candidate
        summary = ", ".join(f"{name} {value:g}" for name, value in choices.items())
        return Fitted(
            scorers["best"], choices=choices, notes=(f"chose {summary}",) if choices else ()
        )
