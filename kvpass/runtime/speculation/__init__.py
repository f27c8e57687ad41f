"""Decides which tokens to try ahead of the text. docs/internals/speculation.md has the method.

Drafters propose candidates, `acceptance` gives those probabilities, and the `controller` grows trees for as
long as `step_costs` say that it pays. The engine verifies them. Nothing here can change a token.
"""
