"""Shared runtime utilities: errors, files, memory, threads and compiled libraries."""
