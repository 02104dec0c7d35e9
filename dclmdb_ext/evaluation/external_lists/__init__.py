"""Reads and validates recommendation lists that were produced by any tool."""
