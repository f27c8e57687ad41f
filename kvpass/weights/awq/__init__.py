"""Activation-aware weight quantisation (Lin et al., 2023): the scales, the clipping and the rounding."""
