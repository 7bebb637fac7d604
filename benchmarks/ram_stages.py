"""Where `ram` spends its time on one core, stage by stage."""

from functools import partial

import numpy as np

import tallylm
from benchmarks.tools import row, seconds, shakespeare, table, wikitext
from tallylm._kernels.jit import kernel
from tallylm._runtime.parallel import limit_threads
from tallylm.models.ram.batch import Reader, runs_in
from tallylm.models.ram.mixer import COLUMNS, forward
from tallylm.models.ram.neurons.tally import look_up
from tallylm.models.ram.paths import Walk
from tallylm.models.ram.workspace import DONE, RUN
from tallylm.text.documents import Texts
from tallylm.text.tokenizers import Framed

STAGES = "Features", "Look-up", "Tallies", "Mixer", "All", "Accuracy too"


def run(options, folder):
    table("Nanoseconds a token", "Model", "Recency", "Nodes a token", *STAGES)
    words = wikitext("train"), wikitext("test").read_text("utf-8")[:400_000]
    for effort, tokens, (train, test) in (
        ("fast", "char", shakespeare()),
        ("default", "char", shakespeare()),
        ("default", "word", words),
    ):
        model = tallylm.fit(train, tokens=tokens, effort=effort)
        for recency in (False, True):
            figures = stages(model.core.with_options(recency=recency), test, 3 * options.repeats)
            row(f"{effort}, {tokens}", "on" if recency else "off", *figures)


def stages(core, text, repeats):
    """Look-up and the mixer are timed alone, and the tallies are the rest of a walk."""
    docs, (member,) = core.tokenizer.encode(Framed(Texts.of([text]))).documents, core.running
    size, network = len(docs.tokens), member.network
    reader, runs = Reader(network, member.read(docs, core.wiring)), runs_in(docs, (0, size))
    nodes = int(network.tree.depths()[docs.tokens].sum())
    parts = (
        partial(member.read, docs, core.wiring),
        partial(_only_look_up, network, reader.features, runs, reader.work),
        partial(reader.walk, runs, np.ones(size), Walk.plain()),
        partial(_only_mix, network.mixer, network.mixer.new_tile(), nodes // COLUMNS),
        partial(core.log_probs, docs),
        partial(core.score_tokens, docs),
    )
    with limit_threads(1):
        features, rows, walk, mixer, *wholes = np.array(seconds(repeats, *parts)) * 1e9 / size
    times = features, rows, walk - rows - mixer, mixer, *wholes
    return f"{nodes / size:.1f}", *(f"{time:,.0f}" for time in times)


@kernel
def _only_look_up(network, features, runs, work):
    work.cursor[RUN] = work.cursor[DONE] = 0
    while work.cursor[RUN] < len(runs):
        look_up(network, features, runs, work)


@kernel
def _only_mix(mixer, tile, tiles):
    for _ in range(tiles):
        forward(mixer, tile, np.int64(COLUMNS))
