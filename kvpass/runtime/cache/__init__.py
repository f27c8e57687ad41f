"""The paged KV cache: `pool` says which blocks are in use, and `storage` holds their tensors."""
