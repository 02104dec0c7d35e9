"""`recurrent`: gated moving averages of a user's events, trained to predict the next one."""

from dclmdb_ext.methods.recurrent.method import Recurrent

__all__ = ["Recurrent"]
