"""Serves `model(input_ids)` without gradients, as evaluations and reference models call it."""
