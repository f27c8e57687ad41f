"""Attention that a model writes out by hand, or leaves to SDPA, with no call of AttentionInterface.

`matching` finds its ops on a tape, `scores` reads what they compute, `long_texts` shows that this stays so
as the text grows, and `rewriting` puts a CausalAttention in their place.
"""
