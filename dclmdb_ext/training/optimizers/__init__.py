"""Optimisers allocate a method's embedding tables and update them."""
