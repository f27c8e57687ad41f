"""Runs one model on several processes. `sharding` rewrites the plan, and `ranks` keeps them in step."""
