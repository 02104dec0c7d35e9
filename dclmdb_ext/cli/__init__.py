"""Parses flags and returns exit codes. Only this package imports argparse.

`--help` imports no heavy library.
"""
