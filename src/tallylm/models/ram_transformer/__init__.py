"""The `ram-transformer` kind: a language model in which every part is a look-up table.

- `wiring` says what each counting neuron and each head reads.
- `forward` finds their counts, and `blend` turns those into probabilities.
- `fitting` learns the blend from held-out text, and `search` scores other wirings there.
- `program` adds a program that `ramnet` grows from prompts and answers.

The columns, the token tree and the counting are those of `ram`.
"""

from tallylm.models.ram_transformer.model import RamTransformerModel

__all__ = ["RamTransformerModel"]
