"""The table engine: address contexts, count their successors, merge the counts, look them up."""
