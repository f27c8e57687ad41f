"""A GGUF file as a `Checkpoint`.

`model` is the way in. `file` and `blocks` read the tensors. The rest turn its `metadata` into a config, a
generation config and a tokenizer.
"""
