"""Count tables: hash a context into an address, count the tokens that follow it, look them up.

- `counts` makes the addresses, and counts and merges shards.
- `packed` holds the result for look-up, in the form that `packing` gives it.
- `ngrams` counts n-grams exactly, with no hashing, so that they can be listed again.

These tables are sorted and read-only, which lets them merge, spill to disk and be mapped. Cells
that are rewritten one at a time are `ramnet.memory`'s.
"""
