"""Weightless networks: RAM neurons, and transformers and solvers built from them."""

from tallylm.ramnet.attention import RAMCrossAttention, SoftRAMAttention
from tallylm.ramnet.bits import from_bits, to_bits
from tallylm.ramnet.choices import ChoiceTable
from tallylm.ramnet.clusters import LabelClusters
from tallylm.ramnet.contrastive import train_contrastive
from tallylm.ramnet.curriculum import stages
from tallylm.ramnet.ffn import BitFFN, ComputedFFN, GroupFFN, RecurrentFFN, TableFFN, TwoLayerFFN
from tallylm.ramnet.layers import RAMLayer, RAMNeuron, RAMTable, random_wiring
from tallylm.ramnet.memory import EMPTY, FALSE, TRUE
from tallylm.ramnet.networks import RAMNetwork, RecurrentNetwork
from tallylm.ramnet.parts import Part, load
from tallylm.ramnet.recurrent import RecurrentRAM
from tallylm.ramnet.routing import (
    ComputedMinMaxAttention,
    ComputedSortingAttention,
    PositionOnlyAttention,
    RAMSortingAttention,
)
from tallylm.ramnet.solvers import Chainer, Rewriter, Sorter, StoryReader, Transducer, TreeFolder
from tallylm.ramnet.transformer import RAMEncoderDecoder, RAMTransformer, RAMTransformerBlock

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
