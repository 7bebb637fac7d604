"""The programs that a `RAMTransformer` grows from prompts and answers.

Read `stream`, then the parts (`links`, `columns`, `heads`, `hopping`, `nesting`), then `output` and
`program`, which run them. `growth` searches for a program among `candidates`, with `wiring`,
`annealing` and `recurrence`.
"""
