import gc
import importlib.util
import os
import random
import re
import secrets
import sys

# Test processes share the cores, and on tiny matrices more threads only wait for each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import pytest
import tokenizers

import tallylm
from tallylm import cli as command_line
from tallylm._runtime import parallel

from support import SMALL_WIRING, prose, sentences

pytest_plugins = ["stores"]

# Left out of `make test-quick`: these train networks, start processes or fit on much text.
SLOW = (
    "tests/analysis/test_comparing.py::test_kinds_are_fitted",
    "tests/analysis/test_pages.py",
    "tests/corpus/test_classifying.py",
    "tests/corpus/test_junk.py::test_a_real_crawl_is_ranked_whatever_its_padding_and_form",
    "tests/io/test_s3.py",
    "tests/kernels/test_cache.py",
    "tests/models/classifier/test_classifier.py::test_a_thousand_labels",
    "tests/models/classifier/test_classifier.py::test_public_sets",
    "tests/models/neural/test_cuda.py",
    "tests/models/neural/test_training.py",
    "tests/models/test_any_memory.py",
    "tests/models/test_mixture.py::test_accuracy_is_exact_on_a_large_vocabulary",
    "tests/models/test_ram_efforts.py",
    "tests/models/test_ram_quality.py",
    "tests/models/test_ram_transformer.py",
    "tests/ramnet/test_assembly.py",
    "tests/ramnet/test_programs.py",
    "tests/search/test_problems.py",
    "tests/tasks/test_chomsky.py",
    "tests/tasks/test_prompted.py",
    "tests/tasks/test_trials.py",
    "tests/tasks/test_weightless.py::test_code_beats_kneser_ney_and_falls_under_its_controls",
    "tests/tasks/test_weightless.py::test_public",
    "tests/test_budget.py",
    "tests/test_cli.py::test_a_pipe_in_any_locale",
    "tests/test_cli.py::test_demo",
    "tests/test_cluster.py",
    "tests/test_compile.py",
    "tests/test_contract.py::test_with_rows_too_wide_to_scan",
    "tests/test_docs.py",
    "tests/test_fuzz.py",
    "tests/test_model_file.py::test_threads_and_spawned_processes_get_the_same_scores",
    "tests/test_update.py",
)
# Left to `make test-long`: each checks the quality of a long fit, or starts slow processes.
LONG = (
    "tests/corpus/test_junk.py::test_a_real_crawl_is_ranked_whatever_its_padding_and_form",
    "tests/models/classifier/test_classifier.py::test_a_thousand_labels",
    "tests/models/classifier/test_classifier.py::test_public_sets",
    "tests/models/neural/test_training.py::test_two_processes_under_torchrun",
    "tests/models/test_ram_efforts.py::test_more_effort_predicts_better",
    "tests/models/test_ram_quality.py::test_words_of_wikitext",
    "tests/ramnet/test_programs.py::test_a_program_holds_on_longer_prompts_and_after_saving[drop v",
    "tests/ramnet/test_programs.py::test_a_program_holds_on_longer_prompts_and_after_saving[last w",
    "tests/search/test_problems.py::test_ram_finds_a_tap_that_its_start_lacks",
    "tests/tasks/test_weightless.py::test_code_beats_kneser_ney_and_falls_under_its_controls",
    "tests/tasks/test_weightless.py::test_public",
    "tests/test_cluster.py::test_a_search_and_the_seeds_of_a_task_repeat",
    "tests/test_cluster.py::test_a_killed_client_or_worker_loses_and_doubles_nothing",
    "tests/test_compile.py::test_a_compiled_image",
    "tests/test_update.py::test_ram_lands_within_two_percent_of_a_refit[char",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark those in `LONG`, and as quick the first case of each function that is not in `SLOW`."""
    first_cases = {}
    for item in items:
        if item.nodeid.startswith(LONG):
            item.add_marker("long")
        if not item.nodeid.startswith(SLOW):
            first_cases.setdefault(item.nodeid.partition("[")[0], item)
    for item in first_cases.values():
        item.add_marker("quick")


def pytest_collection_finish():
    # PyTorch gets one thread, unless a test asks for more.
    if devices := sys.modules.get("tallylm._runtime.devices"):
        devices.thread_count = lambda: parallel._threads.get() or 1
    gc.set_threshold(50_000)
    gc.freeze()  # or each full collection would go through the objects of every import


def pytest_configure(config):
    """A call that is given no seed takes one from `random`, and not from the system."""
    seed = random.Random.seed

    def seed_repeatably(self, a=None, version=2):
        seed(self, random.getrandbits(64) if a is None else a, version)

    patch = pytest.MonkeyPatch()
    patch.setattr(random.Random, "seed", seed_repeatably)
    patch.setattr(secrets, "randbits", random.getrandbits)
    config.add_cleanup(patch.undo)


def seed_global_generators():
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


# Each fixture and test starts from the same state, whatever ran before it.
def pytest_fixture_setup():
    seed_global_generators()


def pytest_runtest_call():
    seed_global_generators()


@pytest.fixture(scope="session")
def ram():
    return tallylm.fit(prose()[:60_000])


@pytest.fixture(scope="session")
def forest():
    """Several trees, each with a vector neuron."""
    return tallylm.fit(sentences(800, words=300), tokens="word", effort="max", wiring=SMALL_WIRING)


@pytest.fixture(scope="session")
def beam():
    return tallylm.fit(prose()[:60_000], "beam")


@pytest.fixture(scope="session")
def ram_file(ram, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "ram.tally"
    ram.save(path)
    return path


@pytest.fixture(scope="session")
def save_hf(tmp_path_factory):
    """Save a tiny random Hugging Face model of some architecture, and return its `hf:` name."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    tokenizer = tallylm.fit(prose()[:20_000], "beam", tokens="bpe:300").tokenizer
    wrapped = transformers.TokenizersBackend(
        tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.definition), eos_token="<|end|>"
    )

    def save(architecture, **settings):
        folder = tmp_path_factory.mktemp(architecture)
        sizes = {"vocab_size": len(wrapped), "hidden_size": 16, "num_hidden_layers": 2}
        config = transformers.AutoConfig.for_model(
            architecture, **sizes | {"initializer_range": 0.3} | settings
        )
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        wrapped.save_pretrained(folder)
        return f"hf:{folder}"

    return save


@pytest.fixture(scope="session")
def hf(save_hf):
    return save_hf("gpt2", n_head=2, n_positions=24)


@pytest.fixture
def fresh_pyctcdecode(monkeypatch):
    """Have pyctcdecode imported anew, since it keeps the `kenlm` that it first found."""
    if not importlib.util.find_spec("pyctcdecode"):
        pytest.skip("pyctcdecode is not installed; `make peers` adds it")
    monkeypatch.setitem(sys.modules, "kenlm", None)
    for name in [name for name in sys.modules if name.startswith("pyctcdecode")]:
        monkeypatch.delitem(sys.modules, name)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli(capsysbinary, here):
    """Run a command that must succeed, and return its output. `cli.err` holds the notices."""

    class Runner:
        def __call__(self, *arguments, status=0):
            actual = command_line.run([str(argument) for argument in arguments])
            out, self.err = (stream.decode() for stream in capsysbinary.readouterr())
            # Whichever test first needs a kernel gets this notice.
            self.err = re.sub(r"Compiling kernels.*\n", "", self.err)
            assert actual == status, self.err
            return out

        def refuses(self, *arguments):
            """The one line that a user's mistake gets."""
            self(*arguments, status=2)
            assert len(self.err.splitlines()) == 1
            return self.err

    return Runner()
