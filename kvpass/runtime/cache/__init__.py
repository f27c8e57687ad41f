"""The content-addressed KV cache. docs/internals/architecture.md has its design.

`index` names the cached texts, and each of the `groups` keeps its layers' blocks for them and for running
requests. `prefix_cache` asks all groups at once, within a `budget`, and `lookup` finds a request's prefix.
All that is plain Python on integers and bytes. `storage` holds the tensors, and `tiers` hold what it cannot.
"""
