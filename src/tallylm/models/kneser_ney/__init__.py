"""Back-off n-gram models: `kn`, which is modified Kneser-Ney, ARPA files and KenLM binaries.

`estimation` turns counts into a `trie`. `binary` finds the `packed` n-grams of KenLM's files, and
`scoring` reads either form. `successors` ranks the next words in a trie, and `followers` in a
binary. The `arpa_` modules convert between a trie and the text format. `pruning`, `merging` and
`quantising` work on `orders`.
"""

from tallylm.models.kneser_ney.model import KneserNeyModel

__all__ = ["KneserNeyModel"]
