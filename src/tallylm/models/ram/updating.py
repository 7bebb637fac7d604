"""Adding text to a fitted `ram` model. The wiring, the gate and the old tokens' codes stay."""

import numpy as np

from tallylm import progress
from tallylm.arrays import Array, frozen
from tallylm.models.ram.fields import extended_traits
from tallylm.models.ram.fitting import Counter, prepare_text, stand_ins_for_unknown
from tallylm.models.ram.neurons import Network
from tallylm.models.ram.tape import read_tape
from tallylm.models.ram.tree import embed, graft
from tallylm.models.ram.wiring import Wiring
from tallylm.parallel import map_shards
from tallylm.tables.counts import KeyShape, merge, rekeyed
from tallylm.tables.packed import Tables, pack
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

_MOST_HOSTS = 8192


def update_network(
    network: Network,
    wiring: Wiring,
    traits: Array,
    docs: Documents,
    tokenizer: Tokenizer,
    seed: int,
) -> tuple[Array, Network]:
    """`tokenizer` has the old tokens first. Return the traits and the network."""
    docs, counted = prepare_text(docs, tokenizer)
    counts = np.bincount(docs.tokens[counted], minlength=len(tokenizer))
    if len(counted) > 2 * network.tree.masses[0]:
        progress.notice("This is over twice the text first fitted; a new fit would predict better.")
    known, tree = len(traits), network.tree
    rare = np.zeros(len(tokenizer), np.bool_)
    if len(tokenizer) > known:
        hosts = _hosts(docs.tokens, counts, known, np.random.default_rng(seed))
        tree, traits = graft(tree, hosts), extended_traits(traits, tokenizer, hosts)
        rare[known:] = (counts[known:] == 1) & stand_ins_for_unknown(tokenizer, counts, counts + 1)[
            known:
        ]
    moved = frozen(tree.leaves[network.tree.tokens], np.int32)
    counter = Counter(
        read_tape(docs, wiring, traits, tree, False), wiring, tree, rare, tokenizer.unknown
    )
    shards = counter.shards(counted)

    def count(table: int) -> Tables:
        old = network.tables.shape(table)
        shape = KeyShape.for_symbols(len(tokenizer), old.address_bits)
        earlier = rekeyed(network.tables.unpack(table), old, shape, moved)
        return pack(merge([earlier, *counter.count(table, [shards], shape)]), shape)

    tables = range(len(wiring.counted))
    packed = list(progress.track(map_shards(count, tables), "Counting", len(tables)))
    return traits, network._replace(tables=Tables.join(packed), tree=tree)


def _hosts(tokens: Array, counts: Array, known: int, rng: np.random.Generator) -> Array:
    """For each new token, the old one whose neighbours in the new text are most like its own."""
    vectors = embed(tokens[:-1], tokens[1:], counts, rng)
    candidates = np.argsort(-counts[:known], kind="stable")[:_MOST_HOSTS]
    new = np.array_split(vectors[known:], 1 + (len(vectors) - known) // 1024)
    return np.concatenate(
        [candidates[(part @ vectors[candidates].T).argmax(axis=1)] for part in new]
    )
