"""`ram`: a context-mixing language model, whose neurons count and whose mixer weighs the counts.

Tokens are the leaves of a binary tree. At each node on a token's path, every neuron gives two
tallies of what it has seen under the left branch and under the right, L and R:

    x_i      = ln((R_i + 0.3) / (L_i + 0.3))        each tally's log odds
    w        = mixer(x, ln(1 + L + R), ...)         a small network, the same at every node
    P(right) = sigmoid(sum of w_i x_i)
    P(token) = the product of the branch probabilities on its path

`reference` is that in plain Python. Read it first, and then the rest in this order:

    what a model is   wiring, efforts, tree, text_index, network, member, model
    scoring           fields, features    what is worked out along the text
                      workspace           how nodes lie in SIMD lanes
                      neurons/tally       the seam for kinds of neuron, each a module beside it
                      mixer               from tallies to log odds
                      paths, frontier     down to a known token; out to the likely ones
                      batch, state, forest, adaptation, attribution    the ways to ask
    fitting           fitting             the steps, which call the following
                      similarity, folds, counting, memory, training, adam, search

Time goes in about equal parts on finding rows, on tallying them and on the mixer, and each grows
with the number of tables. `python -m benchmarks ram_stages` measures them. These did not pay:

- Learned weights for each pair of a context and a node, as a last calibrating stage or as an
  input. They gained what one more table does, at more cost, and could not replace the wide tables.
- A memo of the sums over wide rows, by row and path. It was no faster.
- A more balanced tree. Its paths are shorter, but it loses 0.3 to 1%.
- Other smoothing constants, and the number of distinct tokens as evidence.
- A mixer of 4 units, or one of 32 where there is no recency.
"""

from tallylm.models.ram.model import RamModel

__all__ = ["RamModel"]
