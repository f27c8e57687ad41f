"""The APIs that clients speak. Each body is translated to a `ChatBody`, and each reply is made of deltas."""
