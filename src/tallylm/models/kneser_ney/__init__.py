"""`kn`: interpolated modified Kneser-Ney, and any back-off model from an ARPA file.

`estimation` turns counts into a `trie`, and `scoring` reads it. The `arpa_` modules convert between
a trie and the text format.
"""

from tallylm.models.kneser_ney.model import KneserNeyModel

__all__ = ["KneserNeyModel"]
