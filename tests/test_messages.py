import pickle
import warnings
from pathlib import Path

import pytest

import tallylm
from tallylm._base import progress
from tallylm._base.errors import OptionError, keeping_flags

from support import write


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("--top-k must be at least 1", "top_k must be at least 1"),
        (
            "give --keep or --max-bits-per-byte, not both",
            "give `keep` or `max_bits_per_byte`, not both",
        ),
        ("use --tokens char or --tokens bpe:SIZE.", 'use tokens="char" or tokens="bpe:SIZE".'),
        ("--tokens takes char or word", "tokens takes char or word"),
        ("--model takes gpt here", "model takes gpt here"),
        ("it is for --model kn, not ram", 'it is for model="kn", not ram'),
        ("one row (--format csv)", 'one row (format="csv")'),
        ("it needs --memory 1.5G, and has less", 'it needs memory="1.5G", and has less'),
        ("(try --field turns.content)", '(try field="turns.content")'),
        ("give --field 'a.*' to read each", "give field='a.*' to read each"),
        (
            "the file's end; --rejects FILE helps",
            "the file's end; rejects=FILE helps",
        ),
        ("try a lower --set rate=X", "try a lower rate=X"),
        ("try --no-chat", "try `chat=False`"),
        ("-o and --dropped differ", "output and `dropped` differ"),
        ("run `compile-lm --text` on held-out text", "run `compile-lm --text` on held-out text"),
        ("--docs takes line, not 'a --seed b'", "docs takes line, not 'a --seed b'"),
        (
            'it holds "a --seed text, cut short',
            'it holds "a --seed text, cut short',
        ),
    ],
)
def test_python_reads_keywords_and_the_command_line_flags(flags, keywords):
    error = OptionError(flags)
    assert str(error) == str(pickle.loads(pickle.dumps(error))) == keywords
    with pytest.warns(tallylm.TallyWarning) as caught:
        progress.warn(flags)
    assert (str(caught[0].message), caught[0].filename) == (keywords, __file__)
    with keeping_flags():
        assert str(error) == flags


@pytest.mark.parametrize("name", ["--top-k", "my --tokens char notes.txt"])
def test_the_name_of_a_missing_file_is_not_reworded(here, name):
    for call in (lambda: tallylm.load(name), lambda: tallylm.fit([Path(name)], "kn")):
        with pytest.raises(tallylm.TallyError) as caught:
            call()
        assert str(caught.value).endswith(f"file {name}")


def test_names_in_a_folder_are_not_reworded(here):
    write("data/a --seed b.jsonl", '{"text": "a"}\n{"text": ["--seed"], \n')
    with pytest.raises(tallylm.InputError, match=r"a --seed b\.jsonl, line 2.* rejects=FILE"):
        tallylm.fit(Path("data"), "kn")
    write("other/a.txt", "a b"), write("other/a --seed b.png", "\0\0\0")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tallylm.fit(Path("other"), "kn")
    assert any("(a --seed b.png)" in str(each.message) for each in caught)
