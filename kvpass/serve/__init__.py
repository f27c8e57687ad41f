"""The server. It needs the extra `kvpass[serve]`. See docs/reference/server.md.

`app` has the routes, behind `access`. In an `exchange`, `parsing` reads a request's body, which its protocol
translates to one of `bodies`. That becomes, in `service`, a `choice` for each reply. The `worker` runs those
on the runtime's batcher. `output` makes deltas of their tokens, and `protocols` gives those each API's form.
`listening` starts it all.
"""
