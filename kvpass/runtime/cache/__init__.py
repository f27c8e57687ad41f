"""The content-addressed KV cache. docs/cache.md says what it promises.

`lookup` finds what is cached of a request, and `prefix_cache` looks after its blocks from then on, with a
`budget` over the `pool`, and an `index` with its `eviction` order. All that is plain Python on integers and
bytes. `storage` holds the tensors, `disk` keeps blocks between processes, and `compact` shrinks idle ones.
"""
