"""From a hub id, a folder or a GGUF file to a transformers model, with one copy of its weights.

Each format has a reader that yields a `Checkpoint`, and `assembly` makes the model from that.
"""
