"""Raises KeyboardInterrupt in a run after a given number of checkpoints."""

import itertools
from unittest import mock

from dclmdb_ext.training.checkpoint import Checkpoint


def patch_checkpoint_interrupt(save_count):
    save, count = Checkpoint.save_if_due, itertools.count(1)

    def save_and_stop(*arguments):
        save(*arguments)
        if next(count) == save_count:
            raise KeyboardInterrupt

    return mock.patch.object(Checkpoint, "save_if_due", save_and_stop)
