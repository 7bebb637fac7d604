"""A layer's speed against wisardpkg and plain Python, and what each way of training adds."""

from collections import Counter, defaultdict
from importlib.util import find_spec
from itertools import product

import numpy as np

from benchmarks.tools import row, seconds, table
from tallylm import ramnet
from tallylm._runtime.parallel import limit_threads
from tallylm.ramnet import RAMLayer, to_bits

INPUTS, LABELS, SEEDS = 784, 10, range(10)


def run(options, folder):
    table("784 inputs, 10 labels", "Rows", "Bits", "Step", "Rows a second", "wisardpkg", "Python")
    with limit_threads(1):
        for rows, bits in ((1000, 16), (20_000, 16), (20_000, 28)):
            speed(rows, bits, options.repeats)
    training()


def noisy(rng, prototypes, count, noise):
    labels = rng.integers(len(prototypes), size=count)
    flips = rng.random((count, prototypes.shape[1])) < noise
    return (prototypes[labels] ^ flips).astype(np.uint8), labels


def speed(count, bits, repeats):
    rng = np.random.default_rng(0)
    prototypes = rng.random((LABELS, INPUTS)) < 0.2
    (x, labels), (probes, _) = (noisy(rng, prototypes, count, 0.08) for _ in range(2))
    wiring, fitted = ramnet.random_wiring(INPUTS, INPUTS // bits, bits), {}
    # Each peer gets its input in its own form beforehand.
    listed, listed_probes, names = x.tolist(), probes.tolist(), list(map(str, labels))
    wires, few = wiring.tolist(), min(count, 500)

    def address(inputs, neuron):
        value = 0
        for wire in wires[neuron]:
            value = 2 * value + inputs[wire]
        return neuron, value

    def fit_ours():
        fitted["ours"] = RAMLayer(INPUTS, wiring, "counting", labels=LABELS)
        fitted["ours"].write(x, labels)

    def fit_plain():
        fitted["plain"] = cells = defaultdict(Counter)
        for inputs, name, neuron in (
            (a, b, n) for a, b in zip(listed[:few], names, strict=False) for n in range(len(wires))
        ):
            cells[address(inputs, neuron)][name] += 1

    def ask_plain():
        for inputs in listed_probes[:few]:
            cells = (fitted["plain"].get(address(inputs, n), {}) for n in range(len(wires)))
            Counter(name for cell in cells for name in cell).most_common(1)

    def fit_peer():
        import wisardpkg

        fitted["peer"] = wisardpkg.Wisard(bits)
        fitted["peer"].train(listed, names)

    steps = {
        "Training": [fit_ours, fit_plain, fit_peer],
        "Classifying": [
            lambda: fitted["ours"].classify(probes),
            ask_plain,
            lambda: fitted["peer"].classify(listed_probes),
        ],
    }
    for name, functions in steps.items():
        functions[0]()
        ours, plain, *peer = seconds(repeats, *functions[: 2 + bool(find_spec("wisardpkg"))])
        ratios = f"{peer[0] / ours:.1f}×" if peer else "", f"{plain * count / few / ours:.0f}×"
        row(f"{count:,}", bits, name, f"{count / ours:,.0f}", *ratios)


def training():
    table("Test accuracy in %, mean of 10 seeds", "Method", "Problem", "Without", "With")
    comparisons = [
        ("Through layers", "parity of 4 bits, 2 wires a neuron", through_layers),
        ("Hidden choices", "parity of 50 bits, from up to 8", hidden_choices),
        ("Curriculum", "the same, from 1 to 24 bits and one start", curriculum),
        ("Contrastive", "8 noisy patterns, ternary cells", contrastive),
    ]
    for name, problem, trial in comparisons:
        means = (np.mean([trial(seed, used) for seed in SEEDS]) for used in (False, True))
        row(name, problem, *(f"{100 * mean:.1f}" for mean in means))


def through_layers(seed, used):
    x = np.array(list(product([0, 1], repeat=4)))
    layers = [RAMLayer(4, [[0, 1], [2, 3]]), RAMLayer(2, [[0, 1]])]
    if not used:  # the lower layer is filled at random and left so
        layers[0].write(x, np.random.default_rng(seed).integers(2, size=(16, 2)))
    inputs, network = (x, layers) if used else (layers[0](x), layers[1:])
    return ramnet.RAMNetwork(network).fit(inputs, x.sum(1, keepdims=True) % 2, seed=seed)


def parity(seed, longest, states, **options):
    rng = np.random.default_rng(seed)
    inputs = [rng.integers(2, size=rng.integers(longest) + 1) for _ in range(400)]
    machine = ramnet.RecurrentRAM(2, 2, states)
    machine.fit(inputs, [[-1] * (len(x) - 1) + [x.sum() % 2] for x in inputs], seed=seed, **options)
    probes = to_bits(rng.integers(2**50, size=400), 50).astype(int)
    return (machine(probes)[:, -1] == probes.sum(1) % 2).mean()


def hidden_choices(seed, used):
    return parity(seed, 8, 2 if used else 1)


def curriculum(seed, used):
    return parity(seed, 24, 2, restarts=1, curriculum=6 if used else 1)


def contrastive(seed, used):
    rng = np.random.default_rng(seed)
    prototypes, codes = rng.integers(2, size=(8, 48)), rng.integers(2, size=(8, 32))
    (x, labels), (probes, truth) = (noisy(rng, prototypes, 400, 0.2) for _ in range(2))
    layer = RAMLayer.random(48, 32, 6, seed=seed)
    layer.write(x, codes[labels])
    if used:
        ramnet.train_contrastive(layer, x, codes[labels], seed=seed)
    return ((layer(probes)[:, None] == codes).sum(2).argmax(1) == truth).mean()
