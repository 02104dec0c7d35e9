"""Metadata that identifies a model's shard of the users in a sharded run."""

import dataclasses

from dclmdb_ext.data.sharding import find_shards
from dclmdb_ext.runtime.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sharding:
    """A model's shard in a run with `count` shards. Item-side arrays are replicated."""

    count: int
    index: int | None  # None if the model has the users of all shards
    generation: str = ""  # equal in shards whose item-side arrays are the same
    # For a merged model, each shard's `Model.event_offsets`, which separate updates may advance.
    event_offsets: tuple[dict[str, int], ...] = ()
    # Whether an update of one shard has changed rows without changing the item statistics.
    has_stale_statistics: bool = False

    def find_shard(self, user_id: object) -> int:
        """Returns the index of the shard that a user belongs to."""
        return int(find_shards([user_id], self.count)[0])

    def check_user(self, user_id: object) -> None:
        """Raises InputError if `user_id` is in another shard, to avoid a cold-start response."""
        if self.index is not None and (shard := self.find_shard(user_id)) != self.index:
            raise InputError(
                f"user {str(user_id)[:60]!r} belongs to shard {shard} of {self.count}, but this "
                f"model is shard {self.index}"
            )
