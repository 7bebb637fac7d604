"""How well `ram` and `beam` predict."""

import shutil
from functools import partial
from pathlib import Path

import numba

import tallylm
from benchmarks.tools import process, row, shakespeare, table, wikitext, xz_size

PUBLISHED_BEAM = {
    1_000: (2.954, 5_495, 6_388),
    3_000: (2.654, 14_670, 17_176),
    10_000: (2.482, 44_092, 51_835),
    30_000: (2.289, 120_043, 140_961),
    100_000: (2.193, 346_462, 405_119),
    300_000: (1.990, 919_897, 1_071_750),
    1_003_854: (1.596, 2_753_581, 3_199_496),
}
TEXT_BYTES = 1_500_000
ZPAQ_MARGIN = 8192  # it counts some bytes of its own
RECENCY = {"": True, ", recency off": False}
LENGTHS = {"10 kB": 10**4, "100 kB": 10**5, "1 MB": 10**6, "4 MB": 4 * 10**6, "10 MB": 10**7}


def run(options, folder):
    headline()
    file_size(folder)
    by_training_size()
    updating()
    against_compressors(options.texts, folder)


def headline():
    train, test = shakespeare()
    table("Quality", "Test", "ram", "Top-1 accuracy")
    model = tallylm.fit(train, tokens="char")
    for name, window in (("window 256", 256), ("no window", None)):
        for suffix, recency in RECENCY.items():
            result = model.evaluate(test, window=window, recency=recency)
            figures = f"{result.cross_entropy:.3f} nats", f"{result.accuracy:.1%}"
            row(f"Tiny Shakespeare, {name}{suffix}", *figures)
    model = tallylm.fit(wikitext("train"), tokens="word")
    for suffix, recency in RECENCY.items():
        result = model.evaluate(wikitext("test"), recency=recency)
        figures = f"perplexity {result.perplexity:.1f}", f"{result.accuracy:.1%}"
        row(f"WikiText-2, words{suffix}", *figures)


def file_size(folder):
    texts = {
        "Tiny Shakespeare": shakespeare()[0],
        "WikiText-2": wikitext("train").read_text("utf-8"),
    }
    source, saved = folder / "start.txt", folder / "start.tally"

    def bytes_a_character(text):
        source.write_text(text, "utf-8")
        tallylm.fit(source, output=saved)
        return f"{saved.stat().st_size / len(text):.0f}"

    table("Bytes of model file for each character", "Text", *LENGTHS)
    for name, text in texts.items():
        row(
            name, *(bytes_a_character(text[:n]) if n <= len(text) else "" for n in LENGTHS.values())
        )


def by_training_size():
    train, test = shakespeare()
    columns = "Characters", "ram, recency off", "beam", "Published", "Contexts", "Transitions"
    table("Tiny Shakespeare by training size, in nats", *columns, "Sizes as published")
    for size, (published, *sizes) in PUBLISHED_BEAM.items():
        ram = tallylm.fit(train[:size], tokens="char", vocab_from=train + test)
        beam = tallylm.fit(train[:size], "beam", vocab_from=train + test)
        losses = [model.evaluate(test, recency=False).cross_entropy for model in (ram, beam)]
        stored = [beam.info()[name] for name in ("contexts", "transitions")]
        figures = [f"{loss:.4f}" for loss in losses]
        row(
            f"{size:,}",
            *figures,
            f"{published:.3f}",
            *(f"{n:,}" for n in stored),
            "yes" if stored == sizes else "NO",
        )


def updating():
    train, test = shakespeare()
    table(
        "`ram` updated, against a new fit, in nats",
        "Old characters",
        "New",
        "Updated",
        "New fit",
        "Gap",
    )
    for old, total in [
        (50_000, 100_000),
        (100_000, 1_000_000),
        (500_000, 1_000_000),
        (850_000, 1_000_000),
    ]:
        models = tallylm.fit(train[:old]).update(train[old:total]), tallylm.fit(train[:total])
        updated, new = (model.evaluate(test).cross_entropy for model in models)
        row(
            f"{old:,}",
            f"{total - old:,}",
            f"{updated:.3f}",
            f"{new:.3f}",
            f"{updated / new - 1:+.1%}",
        )


def against_compressors(paths, folder):
    """A compressor is charged its size for the whole text, less its size for the first part."""
    code = b"".join(
        path.read_bytes() for path in sorted(Path(numba.__file__).parent.glob("core/*.py"))
    )
    texts = {"English (WikiText-2)": wikitext("train").read_bytes(), "Python (Numba's core)": code}
    sizes = {"xz -9e": xz_size}
    if shutil.which("zpaq"):
        sizes["zpaq -m5"] = partial(zpaq_size, folder)
    table("Bits a byte on the last tenth", "Text", "MB", "ram", *sizes)
    for name, data in (texts | {path.name: path.read_bytes() for path in paths}).items():
        train, test = split_within_an_octave(data[:TEXT_BYTES])
        ours, tested = tallylm.fit(train).evaluate(test).bits_per_byte, len(test.encode())
        theirs = (8 * (size(train + test) - size(train)) / tested for size in sizes.values())
        megabytes = len((train + test).encode()) / 1e6
        row(name, f"{megabytes:.1f}", *(f"{bits:.3f}" for bits in (ours, *theirs)))


def split_within_an_octave(data):
    """zpaq changes its tables where a file passes a power of two in size."""
    power = 1 << (len(data) + ZPAQ_MARGIN).bit_length() - 1
    if len(data) * 9 // 10 < power + ZPAQ_MARGIN:
        data = data[: power - ZPAQ_MARGIN]
    cut = data.index(b"\n", len(data) * 9 // 10) + 1
    return data[:cut].decode(), data[cut:].decode(errors="ignore")


def zpaq_size(folder, text):
    source, archive = folder / "text", folder / "text.zpaq"
    source.write_text(text, "utf-8")
    archive.unlink(missing_ok=True)
    process("zpaq", "add", archive, source, "-m5")()
    return archive.stat().st_size
