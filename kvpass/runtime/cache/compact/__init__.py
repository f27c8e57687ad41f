"""The transform codec behind `cache_codec="compact"`. docs/internals/kv-compression.md has the method.

`channels` lays a block out as one vector a token, `basis` turns vectors into whole numbers, `entropy` turns
those into bytes, and `codec` joins the three. `sampling` and `fitting` make a basis, `basis_file` keeps it,
and `tier` holds compact blocks in memory.
"""
