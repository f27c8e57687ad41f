"""Texts, chats and their images to tokens, and tokens to a stream of text.

It imports no other layer but `errors`, `system` and `upstream`.
"""
