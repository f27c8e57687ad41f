"""A call's images: cut apart, encoded once each, and placed in its prompts."""
