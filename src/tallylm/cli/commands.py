"""The commands. Each is a thin call to its Python counterpart."""

import sys
import time
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click
from click import Argument, Option

import tallylm
from tallylm._base.options import given, refuse_unknown, setting_of
from tallylm.cli.options import (
    LOADING,
    PATH,
    LazyCommand,
    flags,
    gate_settings,
    load,
    load_for,
    path_of,
    regulation,
    with_settings,
)
from tallylm.cli.terminal import (
    show,
    show_comparison,
    show_completions,
    show_evaluation,
    show_explanation,
    show_filter_report,
    show_task,
)

if TYPE_CHECKING:
    from tallylm._io.urls import AnyPath

_FILES = Argument(["files"], metavar="FILE...", nargs=-1, required=True, type=PATH)
_ANY_FILES = Argument(["files"], metavar="FILE...", nargs=-1, type=PATH)
_MODELS = Argument(["models"], metavar="MODEL...", nargs=-1, required=True)
_ANY_MODELS = Argument(["models"], metavar="[MODEL or KIND]...", nargs=-1)
_MODEL = Argument(["model"]), flags("LoadOptions", *LOADING)
_UPDATING = flags("UpdateFileOptions", required="output", without="model")
_SHRINKING = flags("ShrinkOptions", required="output", without="model")
_EVALUATING = flags("EvaluateOptions"), flags("EvaluateLabelsOptions", "cluster")
_BY_LABEL = flags("FilterByLabelOptions", "label", "min_probability")
_EXPLAINING = flags("ExplainOptions"), flags("ExplainLabelOptions", "label")
_RUNNING = flags("RunOptions", "loops", "device")
_SERVING = flags("ServeOptions", without="model"), flags("RunOptions", "recency")
_JSON = Option(["--json", "as_json"], is_flag=True, help="Print one JSON object.")
_LIST = Option(["--list", "listing"], is_flag=True, help="Name the tasks.")
_COLOR = Option(["--color/--no-color"], default=None, help="Colour it. By default, on a terminal.")
_EXPORTED = Option(["-o", "--output"], metavar="PATH", required=True, help="The file to write.")
_OTHER = "Any other setting of the regulators. Repeatable."
_GATE = Option(["--gate"], metavar="NAME=VALUE", type=setting_of, multiple=True, help=_OTHER)
_GATES = flags("Regulation", "profile", "gates"), _GATE
_JUDGES = flags("Regulation", "embedder", "checker", "good_text")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(tallylm.__version__, message="tallylm %(version)s")
def app() -> None:
    """Language models that fit on a CPU in seconds.

    FILE is a file or a folder, compressed or not, or - for standard input.
    It may be a URL, such as s3://bucket/key, and so may MODEL and an output.
    MODEL is a .tally, ARPA, KenLM or fastText file, or hf:NAME for a Hugging Face model.
    To generate or serve, it may be api:URL for an OpenAI-compatible server.
    """


app.command_class = LazyCommand


@app.command(params=[flags("DemoOptions")])
def demo(**options: Any) -> None:
    """Fit, test and sample on text that ships with Python."""
    result = tallylm.demo(**given(options))
    print(f"Fitted on {result.characters:,} characters of Python's language reference.\n")
    print("model  seconds to fit  held-out loss (nats)  bits a byte  top-1 accuracy")
    for kind, scores in result.held_out.items():
        print(
            f"{kind:5}  {result.seconds[kind]:14.2f}  {scores.cross_entropy:20.3f}"
            f"  {scores.bits_per_byte:11.3f}  {scores.accuracy:14.1%}"
        )
    print(f"\nA sample from ram:\n\n{result.sample}")


@app.command(params=[_FILES, flags("FitOptions", required="output"), *_GATES, _JSON])
def fit(files: "list[AnyPath]", as_json: bool, **options: Any) -> None:
    """Fit a language model on text, with --label a classifier, or with --answer a program."""
    started = time.perf_counter()
    fitted = tallylm.fit(files, **with_settings(regulation(options)))
    _show_written(fitted, options["output"], started, as_json)


@app.command(params=[_FILES, flags("SearchOptions", required="output"), _JSON])
def search(files: "list[AnyPath]", as_json: bool, **options: Any) -> None:
    """Find a wiring that suits a text, and fit a model with it."""
    started = time.perf_counter()
    result = tallylm.search_wiring(files, **with_settings(options))
    _show_written(result.model, options["output"], started, as_json, **result.summary())


def _show_written(
    model: "tallylm.Model", output: str, started: float, as_json: bool, **more: Any
) -> None:
    from tallylm._io.urls import size_of_file

    facts = {name: value for name, value in model.info().items() if name != "privacy"}
    seconds = round(time.perf_counter() - started, 2)
    show(facts | more | {"file_bytes": size_of_file(path_of(output)), "seconds": seconds}, as_json)


@app.command(params=[Argument(["model"]), _FILES, _UPDATING, _JSON])
def update(model: str, files: "list[AnyPath]", as_json: bool, **options: Any) -> None:
    """Add text to a model, without its old text."""
    started = time.perf_counter()
    updated = tallylm.update(model, files, **given(options))
    _show_written(updated, options["output"], started, as_json)


@app.command(params=[_MODELS, flags("MixOptions", required="output"), _JSON])
def mix(models: list[str], as_json: bool, **options: Any) -> None:
    """Blend models that share a tokenizer, or merge back-off models into one."""
    started = time.perf_counter()
    _show_written(tallylm.mix(models, **given(options)), options["output"], started, as_json)


@app.command(params=[Argument(["model"]), _SHRINKING, _JSON])
def shrink(model: str, as_json: bool, **options: Any) -> None:
    """Make a back-off model small: quantise it, and prune it to a size."""
    started = time.perf_counter()
    _show_written(tallylm.shrink(model, **given(options)), options["output"], started, as_json)


@app.command(params=[*_MODEL, _EXPORTED])
def export(model: str, output: str, **options: Any) -> None:
    """Convert between .tally and ARPA, or write a wiring as .toml."""
    load_for(model, options, "LoadOptions", None).export(output)


@app.command("eval", params=[*_MODEL, _FILES, *_EVALUATING, _RUNNING, _JSON])
def evaluate(model: str, files: "list[AnyPath]", as_json: bool, **options: Any) -> None:
    """Measure a language model's loss, or how well a model finds labels."""
    loaded = load_for(model, options, "EvaluateOptions", "EvaluateLabelsOptions")
    show_evaluation(asdict(loaded.evaluate(files, **given(options))), as_json)


@app.command(params=[*_MODEL, _FILES, flags("ScoreFilesOptions"), _RUNNING])
def score(model: str, files: "list[AnyPath]", **options: Any) -> None:
    """Add scores to each line or record."""
    load_for(model, options, "ScoreFilesOptions", None).score_files(files, **given(options))


@app.command(params=[Argument(["model"]), _FILES, flags("ClassifyFilesOptions")])
def classify(model: str, files: "list[AnyPath]", **options: Any) -> None:
    """Add a classifier's label and its probability to each line or record."""
    loaded = load_for(model, options, None, "ClassifyFilesOptions")
    loaded.classify_files(files, **given(options))


@app.command(params=[Argument(["model"]), _FILES, flags("AnswerFilesOptions")])
def answer(model: str, files: "list[AnyPath]", **options: Any) -> None:
    """Add a learned program's answer to each line or record."""
    load_for(model, options, "AnswerFilesOptions", None).answer_files(files, **given(options))


@app.command(
    "filter",
    params=[
        *_MODEL,
        _ANY_FILES,
        flags("FilterOptions", required="output"),
        _BY_LABEL,
        _RUNNING,
        _JSON,
    ],
)
def filter_(model: str, files: "list[AnyPath]", as_json: bool, **options: Any) -> None:
    """Keep the records that a language model finds most like its text, or that have a label.

    With --reuse-scores, MODEL may be left out.
    """
    from tallylm.api.loading import names_model

    if options["reuse_scores"] and (options["label"] or not names_model(model)):
        files = list(files) if names_model(model) else [path_of(model), *files]
        needing_model = {
            n: options.pop(n) for n in ("against", *LOADING, "loops", "device", "recency")
        }
        if extra := given(needing_model):
            raise click.UsageError(f"--{min(extra)} needs MODEL")
        del options["reuse_scores"]
        report = tallylm.filter_scored(files, **given(options))
    elif not files:
        raise click.UsageError("name a MODEL and at least one FILE")
    else:
        loaded = load_for(model, options, "FilterOptions", "FilterByLabelOptions")
        report = loaded.filter(files, **given(options))
    _show_kept(report, options, as_json)


@app.command(params=[_FILES, flags("SelectOptions", required="output like keep"), _JSON])
def select(files: "list[AnyPath]", as_json: bool, **options: Any) -> None:
    """Keep the records that are most like some examples."""
    _show_kept(tallylm.select(files, **given(options)), options, as_json)


def _show_kept(report: "tallylm.FilterReport", options: dict[str, Any], as_json: bool) -> None:
    piped = "-" in (options["output"], options["dropped"])
    with redirect_stdout(sys.stderr if piped else sys.stdout):
        show_filter_report(report.totals(), as_json)


@app.command(params=[*_MODEL, flags("GenerateOptions"), *_GATES, _JUDGES, _RUNNING])
def generate(model: str, **options: Any) -> None:
    """Continue a prompt."""
    options = regulation(options)
    loaded = load_for(model, options, "GenerateOptions", None)
    prompt = given(options).get("prompt", "")
    pieces = loaded.stream(**given(options))
    watched = sys.stdout.isatty()
    continues = (
        options["chat"] is False if loaded.kind == "api" else loaded.core.answer(prompt) is None
    )
    sys.stdout.write(prompt if watched and continues else "")
    for piece in pieces:
        print(piece, end="", flush=watched)
    print()


@app.command(params=[*_MODEL, flags("CompleteOptions"), _RUNNING, _JSON])
def complete(model: str, as_json: bool, **options: Any) -> None:
    """Finish the word that a prompt has begun, or offer the next."""
    loaded = load_for(model, options, "CompleteOptions", None)
    show_completions(loaded.complete(**given(options)), as_json)


@app.command(params=[*_MODEL, *_SERVING, *_GATES, _JUDGES, _RUNNING])
def serve(model: str, **options: Any) -> None:
    """Answer HTTP requests, with OpenAI's API and routes for score, classify and complete."""
    options = regulation(options)
    loaded = load(model, options)
    if isinstance(loaded, tallylm.Model):
        loaded = loaded.with_options(recency=options.pop("recency"))
    refuse_unknown(given(options).keys() & {"recency", "loops", "device"}, loaded.name)
    tallylm.serve(loaded, **given(options))


@app.command(params=[*_MODEL, _FILES, *_EXPLAINING, _COLOR, _RUNNING, _JSON])
def explain(
    model: str, files: "list[AnyPath]", color: bool | None, as_json: bool, **options: Any
) -> None:
    """Colour a text, or a trace of `generate`, by surprise, or by what decided its label."""
    loaded = load_for(model, options, "ExplainOptions", "ExplainLabelOptions")
    explanation = loaded.explain(files, **given(options))
    show_explanation(explanation, as_json, color, options["output"])


@app.command(params=[_MODELS, flags("CompareOptions", required="on"), _JSON])
def compare(as_json: bool, **options: Any) -> None:
    """Set models side by side on the same text."""
    show_comparison(tallylm.compare(**given(options)), as_json)


@app.command(params=[Argument(["file"], type=PATH)])
def trace(file: "AnyPath") -> None:
    """Show what the regulators did in a run of `generate --trace`."""
    print(*tallylm.trace_lines(tallylm.read_trace(file)), sep="\n")


@app.command(params=[*_GATES])
def rules(**options: Any) -> None:
    """Print the regulators as a system prompt."""
    print(tallylm.prompt_rules(tallylm.Regulation.of(**gate_settings(options))))


@app.command(params=[*_MODEL, _JSON])
def info(model: str, as_json: bool, **options: Any) -> None:
    """Describe a model."""
    show(load(model, options).info(), as_json)


@app.command("compile", params=[_ANY_MODELS, flags("CompileOptions"), _JSON])
def compile_(as_json: bool, **options: Any) -> None:
    """Compile kernels ahead of time, as when building an image."""
    compiled = tallylm.compile(**given(options))
    show(asdict(compiled) | {"folder": str(compiled.folder)}, as_json)


@app.command(params=[Argument(["name"], required=False), _LIST, flags("TaskOptions"), _JSON])
def task(name: str | None, listing: bool, as_json: bool, **options: Any) -> None:
    """Train and test on a benchmark task."""
    from tallylm.api.options.tasks import TaskOptions
    from tallylm.tasks.base import free_folder

    if listing:
        show(tallylm.list_tasks(), as_json)
    elif name is None:
        raise click.UsageError("name a task; --list shows them")
    else:
        options = with_settings(options)
        options.setdefault("output", free_folder(TaskOptions(name, **options)))
        show_task(asdict(tallylm.task(name, **options)), as_json)
