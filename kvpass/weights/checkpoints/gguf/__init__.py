"""A GGUF file as a `Checkpoint`.

`model` is the way in. `file` and `blocks` read the tensors, and `values`, `names`, `orders` and `tensors`
undo what the converter did to them. The rest turn the `metadata` into a config, a generation config and a
tokenizer.
"""
