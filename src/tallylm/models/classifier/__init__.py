"""Text classifiers: our own, and in `fasttext` those that fastText trained.

`model` has the formula, and `fitting` the steps of training. `features` reads text for both.
`likeness` uses the same parts to rank a pool by some examples.
"""
