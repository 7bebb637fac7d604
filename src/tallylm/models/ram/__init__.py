"""`ram`: a context-mixing language model, whose neurons count and whose mixer weighs the counts.

Tokens are the leaves of a binary tree. At each node on a token's path, every neuron tallies
what it has seen under the left branch and under the right, L and R:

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
                      batch, short, state, forest, adaptation, attribution    the ways to ask
    fitting           fitting             the steps, which call the following
                      similarity, folds, counting, memory, training, adam, search

In scoring letters, walking the paths and tallying take over half of the time, and the mixer about a
fifth. Tallying is bound by the widest rows, and by mispredicting each row's length. With recency,
following the caches' links takes the most. `python -m benchmarks ram_stages` measures the stages.
These did not pay:

- Learned weights for each pair of a context and a node, as a last calibrating stage or as an
  input. They gained what one more table does, at more cost, and could not replace the wide tables.
- A memo of the sums over wide rows, by row and path. It was no faster.
- Sweeping two vectors of entries between branches.
- A more balanced tree. Its paths are shorter, but it loses 0.3 to 1%.
- Smoothing by other constants or towards the frequencies, and exact logarithms.
- Fewer tables: each one dropped costs 0.2 to 1.4%, as does a mixer of 8 units.
- For words: continuation counts, one tally, and wider or longer-trained vectors.
- For letters at `max`: vectors, and more tables. A small LSTM gained 0.9% for minutes of training.
"""

from tallylm.models.ram.model import RamModel

__all__ = ["RamModel"]
