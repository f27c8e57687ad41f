"""What answers the calls of transformers: `generate`, `generate_batch`, `forward`, and its caches.

It may import `compiler`, `runtime` and all below them.
"""
