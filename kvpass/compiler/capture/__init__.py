"""From a transformers model to an ATen graph of one forward pass, with attention as one opaque op.

`recording` is the way in. `guards` notice when the model's code or settings have changed since. It may import
`passes`, `weights` and `kernels`.
"""
