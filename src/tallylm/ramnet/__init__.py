"""Weightless networks: RAM neurons, and transformers and solvers built from them.

A RAM neuron is wired to some input bits, and reads them as the address of a cell. It learns by
writing cells, with no weights and no gradients. Bits are arrays of 0 and 1, high bit first.
"""

from tallylm.ramnet.attention import RAMCrossAttention, SoftRAMAttention
from tallylm.ramnet.choices import ChoiceTable
from tallylm.ramnet.clusters import LabelClusters
from tallylm.ramnet.ffn import BitFFN, ComputedFFN, GroupFFN, RecurrentFFN, TableFFN, TwoLayerFFN
from tallylm.ramnet.layers import (
    RAMLayer,
    RAMNeuron,
    RAMTable,
    from_bits,
    random_wiring,
    to_bits,
    train_contrastive,
)
from tallylm.ramnet.memory import EMPTY, FALSE, TRUE
from tallylm.ramnet.networks import RAMNetwork, RecurrentNetwork, RecurrentRAM, stages
from tallylm.ramnet.parts import Part, load
from tallylm.ramnet.solvers import Chainer, Rewriter, Sorter, StoryReader, Transducer, TreeFolder
from tallylm.ramnet.transformer import (
    ComputedMinMaxAttention,
    ComputedSortingAttention,
    PositionOnlyAttention,
    RAMEncoderDecoder,
    RAMSortingAttention,
    RAMTransformer,
    RAMTransformerBlock,
)

__all__ = [
    "EMPTY",
    "FALSE",
    "TRUE",
    "BitFFN",
    "Chainer",
    "ChoiceTable",
    "ComputedFFN",
    "ComputedMinMaxAttention",
    "ComputedSortingAttention",
    "GroupFFN",
    "LabelClusters",
    "Part",
    "PositionOnlyAttention",
    "RAMCrossAttention",
    "RAMEncoderDecoder",
    "RAMLayer",
    "RAMNetwork",
    "RAMNeuron",
    "RAMSortingAttention",
    "RAMTable",
    "RAMTransformer",
    "RAMTransformerBlock",
    "RecurrentFFN",
    "RecurrentNetwork",
    "RecurrentRAM",
    "Rewriter",
    "SoftRAMAttention",
    "Sorter",
    "StoryReader",
    "TableFFN",
    "Transducer",
    "TreeFolder",
    "TwoLayerFFN",
    "from_bits",
    "load",
    "random_wiring",
    "stages",
    "to_bits",
    "train_contrastive",
]
