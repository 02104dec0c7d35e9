"""Interaction statistics for `blend`, and the named ranking features computed from them."""
