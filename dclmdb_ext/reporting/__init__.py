"""Presents results: terminal tables, CSV and Parquet files, charts and the HTML report."""
