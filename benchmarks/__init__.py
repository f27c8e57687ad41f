"""Measurements against peers and against unoptimized transformers. See docs/reference/benchmarks.md."""
