"""How a model spells its thoughts and its tool calls. See docs/internals/replies.md.

`learning` has the chat template write `probes`, and reads the `forms` off them. A `reader` then takes a reply
apart as it comes. All of them see a text in which `markers` stand for the model's own tokens.
"""
