"""Reads files and in-memory tables as logs.

`sources` finds the files, `formats` opens each as a `Table`, `schema.infer_schema` assigns roles to
its columns, and `conversion` parses them into a `Log`.
"""
