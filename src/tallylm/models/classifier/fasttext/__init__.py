"""Runs the supervised models that fastText saves, as `.bin` or `.ftz`.

`reader` parses a file. `features` and `subwords` turn a text into rows of the input matrix,
`matrix` sums those, and `output` turns their mean into probabilities.
"""
