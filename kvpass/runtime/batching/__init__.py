"""Runs jobs that come and go at any time, as a server's do. Each job chooses its own tokens."""
