"""Runs a plan whose matrices lie in files: some are loaded for good, and the rest pass through a ring.

`rewrite` is the way in. Nothing here knows of the engine.
"""
