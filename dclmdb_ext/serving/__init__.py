"""The HTTP server: routes, limits, worker processes and model reloading."""
