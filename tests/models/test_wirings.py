import pytest

import tallylm

from support import prose, write

pytestmark = pytest.mark.usefixtures("here")
PLAIN = 'counted = ["", "1", "word 1"]\nrecent = [["1", 8, 256, 16]]\nhidden = [8]\n'


@pytest.mark.parametrize("kind", ["ram", "ram-transformer", "token-clusters", "bit-clusters"])
def test_a_wiring_comes_back_from_its_file_or_its_model(cli, kind):
    text = write("a.txt", prose()[:3000])
    first = tallylm.fit(text, kind, seed=3, output="m.tally")
    cli("export", "m.tally", "-o", "w.toml")
    for source in ("w.toml", "m.tally"):
        cli("fit", text, "--model", kind, "--wiring", source, "--seed", 3, "-o", "again.tally")
        assert tallylm.load("again.tally").score("a b").log_prob == first.score("a b").log_prob


@pytest.mark.parametrize(
    "text", ["\ufeff" + PLAIN.replace("\n", "\r\n"), PLAIN.replace("word", "WORD")]
)
def test_as_an_editor_saves_it(text):
    models = [tallylm.fit(prose()[:2000], wiring=write("w.toml", toml)) for toml in (PLAIN, text)]
    assert models[0].score("the value").log_prob == models[1].score("the value").log_prob


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"word 1"', '"wrod 1"', "'wrod' is not a tap"),
        ('"1",', '"0",', "'0' is not a tap"),
        ('"word 1"', '"1:40"', "is not a tap"),
        ('"word 1"', "7", "in quotes"),
        ("8, 256", "0, 256", "not a recency neuron"),
        ("[8]", "[7]", "multiples of 4"),
        ("hidden", "hiden", "takes the lists"),
        ("[8]", "[8", "Unclosed array"),
        ("hidden", 'model = "bit-clusters"\nhidden', "for --model bit-clusters"),
    ],
)
def test_a_bad_wiring_is_explained(cli, old, new, cause):
    write("w.toml", PLAIN.replace(old, new, 1))
    assert cause in cli.refuses("fit", write("a.txt", "a b"), "--wiring", "w.toml", "-o", "m.tally")


def test_export_keeps_to_wirings(cli, ram_file):
    write("pyproject.toml", "[project]\n")
    assert "would be overwritten" in cli.refuses("export", ram_file, "-o", "pyproject.toml")
    with pytest.raises(tallylm.OptionError, match="no wiring"):
        tallylm.fit("a", "kn").export("w.toml")
