"""Settings for metric averaging and cutoffs."""

from dclmdb_ext.config.declare import SettingGroup, setting

AVERAGES = ("held-out", "all")


class EvaluationSettings(SettingGroup):
    average: str = setting(
        "held-out",
        "average metrics over users with a held-out item, or over all users as the paper does",
        choices=AVERAGES,
    )
    k: int | None = setting(None, "an additional cutoff, besides 20 and 50", least=1)
    most_users: int = setting(
        200_000, "the maximum number of users to evaluate; above it, users are sampled", least=1
    )
    next_click_events: int = setting(
        2000, "how many test events to sample for the next-click metrics; 0 skips them", least=0
    )

    @property
    def cutoffs(self) -> list[int]:
        """The list lengths at which metrics are computed, in ascending order."""
        return sorted({20, 50, self.k or 20})
