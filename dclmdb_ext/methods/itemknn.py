"""Item-based nearest neighbours: an item's score is its summed similarity to the history."""

from typing import Any

from dclmdb_ext.features.neighbours import ItemNeighbours
from dclmdb_ext.methods import Job, register, setting
from dclmdb_ext.methods.families.grid_search import GridSearchMethod
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.retrieval.item_item import ItemItemScorer


@register
class ItemKNN(GridSearchMethod["ItemKNN.Settings"]):
    name = "itemknn"

    class Settings(GridSearchMethod.Settings):
        neighbours: int = setting(
            None, "neighbours per item (default: chosen on validation)", least=1, most=4096
        )
        damping: float = setting(
            None,
            "a neighbour's weight is divided by its popularity to this power"
            " (default: chosen on validation)",
            least=0,
            most=2,
        )

    def get_search_grid(self) -> dict[str, list[Any]]:
        return {"damping": [0.0, 0.3, 0.6], "neighbours": [10, 30, 100, 300, 1000]}

    def fit_scorer(self, settings: Settings, job: Job) -> ItemItemScorer:
        dataset, backend = self.split, SearchBackend(job.runtime)
        neighbours = ItemNeighbours.from_positives(
            dataset.history.positives,
            dataset.shape[1],
            backend,
            settings.neighbours,
            settings.damping,
        )
        return ItemItemScorer(similarities=neighbours, popularity=dataset.popularity)
