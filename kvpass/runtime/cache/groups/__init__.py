"""Layers that keep the same kind of state form a group. `group` has the questions that each one answers."""
