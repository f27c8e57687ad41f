"""The OpenAI-compatible server. It needs the extra `kvpass[serve]`, and docs/server.md describes it.

`app` has the routes. A request's `bodies` become, in `service`, a `choice` for each reply. The `worker` runs
those on the runtime's batcher, and `replies` gives what they yield OpenAI's form. `listening` starts it all.
"""
