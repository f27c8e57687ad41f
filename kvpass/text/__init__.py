"""Texts and chats to tokens, and tokens to a stream of text.

It imports no other layer but `errors`.
"""
