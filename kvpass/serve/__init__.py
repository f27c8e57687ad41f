"""The OpenAI-compatible server. It needs the extra `kvpass[serve]`. See docs/reference/server.md.

`app` has the routes, behind `access`. `parsing` reads a request's `bodies`, which become, in `service`, a
`choice` for each reply. The `worker` runs those on the runtime's batcher. `output` makes deltas of their
tokens, and `replies` gives those OpenAI's form. `listening` starts it all.
"""
