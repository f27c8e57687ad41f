"""Measurements against peers and against unoptimized transformers. docs/performance.md has the method."""
