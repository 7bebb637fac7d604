"""The kernels of `ram` against slow, obvious references."""

from collections import Counter

import numpy as np
import pytest

import tallylm
from tallylm.models.common import later_copies
from tallylm.models.ram import mixer as gates
from tallylm.models.ram import model as ram_module
from tallylm.models.ram.workspace import Workspace
from tallylm.models.ram.fields import Field
from tallylm.models.ram.folds import split_text
from tallylm.models.ram.paths import Walk, walk_paths
from tallylm.models.ram.features import read_features
from tallylm.models.ram.wiring import parse_taps

from support import encode, prose


def network_of(core):
    return core.members[0].network


def tape_of(core, docs):
    return read_features(docs, core.wiring, core.members[0].traits, network_of(core).tree, True)


def contexts(features, neuron):
    """What a neuron reads before each token, as a plain tuple."""
    taps, fields = parse_taps(neuron), features.fields.tolist()
    return [
        tuple(fields[tap.field][i - tap.distance] >> tap.dropped for tap in taps)
        if all(tap.distance <= i for tap in taps)
        else None
        for i in range(len(features.tokens))
    ]


def log(x):
    mantissa, exponent = np.frexp(x)
    f = 2 * mantissa - 1
    return (exponent - 1 + f + f * (1 - f) * (0.4228 - 0.1565 * f)) * np.log(2)


def reference_logit(mixer, successors, node, position):
    """`successors` has a list of (leaf, tally, tally of the second kind) for each neuron."""
    low, middle, high, depth = node
    left, right = (
        np.array([[sum(s[k] for s in row if a <= s[0] < b) for k in (1, 2)] for row in successors])
        for a, b in ((low, middle), (middle, high))
    )
    prior = log((high - middle) / (middle - low))
    if not (left + right).any():
        return prior
    odds = log((right + 0.3) / (left + 0.3))
    flip = -1 if odds[:, 0].sum() < 0 else 1
    signed = np.zeros(mixer.signed)
    signed[: odds.size + 2] = [*(flip * odds.ravel()), flip * prior, 1]
    sides = flip * (np.sign(right[:, 0]) - np.sign(left[:, 0]))
    plain = np.column_stack([0.4 * log(1 + left[:, 0] + right[:, 0]), sides]).ravel()
    values = [*signed, *plain, 0.15 * depth, 0.2 * log(high - low), 1, 0.2 * log(position + 1)]
    for matrix in mixer.matrices():
        output = values @ matrix[: len(values)].astype(float) + matrix[-1]
        values = np.where(output < 0, 0.05 * output, output)
    return np.clip(flip * output @ signed, -16, 16)


def reference_log_probs(core, train, test):
    tree, tables, features = network_of(core).tree, tape_of(core, train), tape_of(core, test)
    counted = ~later_copies(train.tokens, core.tokenizer.pieces.sizes, core.tokenizer.end)
    folds = split_text(np.flatnonzero(counted)).folds
    fold = {i: n for n, blocks in enumerate(folds) for block in blocks for i in block.tolist()}
    successors = [[] for _ in test.tokens]
    for neuron in core.wiring.counted:
        seen, last = {}, {}
        within = core.wiring.once_within(core.wiring.counted.index(neuron))
        for i, pair in enumerate(zip(contexts(tables, neuron), tables.leaves, strict=True)):
            again = pair in last and i - last[pair] < within and fold.get(i) == fold.get(last[pair])
            if counted[i] and pair[0] is not None and not again:
                seen.setdefault(pair[0], Counter())[pair[1]] += 1
            last[pair] = i
        for row, context in zip(successors, contexts(features, neuron), strict=True):
            row.append([(leaf, n, 1) for leaf, n in seen.get(context, {}).items()])
    for neuron, recall, slow, fast in core.wiring.recent:
        read = contexts(features, neuron)
        for i, row in enumerate(successors):
            ago = [i - j for j in range(i) if read[j] == read[i] is not None][-recall:]
            row.append(
                [(features.leaves[i - d], slow / (slow + d), 2 * fast / (fast + d)) for d in ago]
            )
    for i, leaf in enumerate(features.leaves):
        path = tree.nodes[(tree.nodes[:, 0] <= leaf) & (leaf < tree.nodes[:, 2])].tolist()
        logits = np.array(
            [reference_logit(network_of(core).mixer, successors[i], n, i) for n in path]
        )
        turns = np.array([1 if leaf >= node[1] else -1 for node in path])
        yield -np.log1p(np.exp(-turns * logits)).sum()


@pytest.mark.parametrize(("tokens", "size"), [("char+byte", 250), ("bpe:500", 400), ("word", 700)])
def test_scores_match_the_reference(tokens, size):
    train = prose()[:20_000]
    model = tallylm.fit(train, tokens=tokens, vocab_from=prose()[:30_000])
    test = encode(model, prose()[19_900 : 19_900 + size])
    expected = list(reference_log_probs(model.core, encode(model, train), test))
    assert model.log_probs(test) == pytest.approx(expected, abs=2e-4)


def test_the_gradient_matches_finite_differences():
    core = tallylm.fit(prose()[:8000], tokens="word").core
    features = tape_of(core, encode(core, prose()[9000:11_000]))
    nodes = network_of(core).tree.nodes
    depths = [((nodes[:, 0] <= leaf) & (leaf < nodes[:, 2])).sum() for leaf in features.leaves]
    ends = np.cumsum([0, *depths])
    # Only full tiles are learned from, so take tokens whose paths fill some exactly.
    start, stop = next(
        (a, b)
        for a in range(20, 99)
        for b in range(a + 5, 150)
        if (ends[b] - ends[a]) % gates.COLUMNS == 0
    )

    def loss(adam, rate):
        probs, work = np.ones(len(features.tokens)), Workspace.for_network(network_of(core))
        walk_paths(
            network_of(core),
            features,
            np.array([[start, stop, 1]]),
            work,
            probs,
            Walk.learning(adam, rate, 10**9),
        )
        return -np.log(probs).sum()

    adam, weights = gates.AdamState.for_mixer(network_of(core).mixer), network_of(core).mixer.weights
    loss(adam, 1.0)
    for offset in network_of(core).mixer.layers[:, 4]:
        layer = np.abs(adam.gradient[offset : offset + 2000])
        ratios = []
        for index in offset + np.argsort(layer)[-11:]:
            weights[index] += 2e-4
            above = loss(adam, 0.0)
            weights[index] -= 4e-4
            ratios.append((above - loss(adam, 0.0)) / 4e-4 / adam.gradient[index])
            weights[index] += 2e-4
        # A step may cross a unit's kink, so a few ratios can be off.
        assert np.quantile(ratios, [0.3, 0.7]) == pytest.approx([1, 1], abs=0.03)


def test_the_gate_without_recency_neurons_gives_the_same_scores(ram):
    docs, network = encode(ram, prose()[70_000:71_000]), network_of(ram.core)
    probs, runs = np.ones(len(docs.tokens)), np.array([[0, len(docs.tokens), 0]])
    work = Workspace.for_network(network)
    walk_paths(network, tape_of(ram.core, docs), runs, work, probs, Walk.plain())
    assert ram.with_options(recency=False).log_probs(docs) == pytest.approx(np.log(probs), abs=1e-5)


def test_a_long_document_scores_the_same_in_sections_and_in_steps(ram, monkeypatch):
    docs = encode(ram, prose()[70_000:76_000])
    whole = ram.log_probs(docs)
    monkeypatch.setattr(ram_module, "_SECTION", 777)
    assert ram.log_probs(docs) == pytest.approx(whole, abs=1e-9)
    state = ram.start()
    for position, token in enumerate(docs.tokens.tolist()):
        if position % 500 == 499:
            assert state.next_log_probs()[token] == pytest.approx(whole[position], abs=1e-5)
        state.push(token)


def test_derived_fields(ram):
    text = "If x:\n  f([Cat, dog], cat"
    fields = tape_of(ram.core, encode(ram, text)).fields
    first, last = text.index("Cat") + 2, len(text) - 1
    assert fields[Field.WORD, last] == fields[Field.WORD, first] == fields[Field.EARLIER_WORD, last]
    assert fields[Field.LAST_WORD, last] == fields[Field.WORD, text.index("g]")]
    assert fields[Field.WORD, last - 3] == 0
    assert fields[Field.COLUMN, last] == len("  f([Cat, dog], cat")
    assert fields[Field.INDENT, last] & 255 == 2
    assert fields[Field.BRACKETS, last] == fields[Field.BRACKETS, text.index("(")] != 0


def test_long_copies_are_marked_and_short_ones_only_where_they_are_the_rule():
    a, b, c = np.random.default_rng(0).integers(0, 999, (3, 2000)).astype(np.int32)
    copied = later_copies(np.concatenate([a, b, a[100:1300], c, b[:500]]), np.ones(999), -1)
    assert np.flatnonzero(copied).tolist() == list(range(4000, 5200))
    copied = later_copies(np.repeat(a.reshape(20, 100), 2, axis=0).ravel(), np.ones(999), -1)
    assert copied.reshape(40, 100).mean(axis=1).round().tolist() == [0, 1] * 20


def test_the_tree_puts_tokens_that_share_neighbours_together():
    rng = np.random.default_rng(0)
    groups = [[f"{kind}{n}" for n in range(8)] for kind in "abc"]
    text = " ".join(rng.choice(group) for _ in range(3000) for group in groups)
    model = tallylm.fit(text, tokens="word")
    order = "".join(model.vocabulary[token][0] for token in network_of(model.core).tree.tokens)
    assert all(kind * 8 in order.replace("<", "").replace("\n", "") for kind in "abc")


def test_wide_rows_read_the_same_whether_spread_or_searched(monkeypatch):
    text = "".join(map(chr, np.random.default_rng(0).integers(65, 110, 60_000)))

    def scores():
        model = tallylm.fit(text[:50_000], tokens="char")
        return model.log_probs(encode(model, text[50_000:]))

    spread = scores()
    monkeypatch.setattr("tallylm.models.ram.workspace._FEW_LEAVES", 0)
    assert (scores() == spread).all()
