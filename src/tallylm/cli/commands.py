"""The commands. Each is a thin call to its Python counterpart."""

import sys
import time
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from click import option

import tallylm
from tallylm.cli import options as shared
from tallylm.cli.options import PATH, fractions, given, load, numbers, with_own
from tallylm.cli.terminal import (
    show,
    show_comparison,
    show_explanation,
    show_filter_report,
    show_task,
)

normalize = option(
    "--normalize", metavar="nfc|none", help="The Unicode form that the model reads. [nfc]"
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(tallylm.__version__, message="tallylm %(version)s")
def app() -> None:
    """Language models that fit on a CPU in seconds.

    FILE is a file or a folder, compressed or not, or - for standard input.
    MODEL is a .tally file, an ARPA file, or hf:NAME for a Hugging Face model.
    """


@app.command()
@option("--seed", metavar="N", default=0)
def demo(seed: int) -> None:
    """Fit, test and sample on text that ships with Python."""
    result = tallylm.demo(seed)
    print(f"Fitted on {result.characters:,} characters of Python's language reference.\n")
    print("model  seconds to fit  held-out loss (nats)  bits a byte  top-1 accuracy")
    for kind, scores in result.held_out.items():
        print(
            f"{kind:5}  {result.seconds[kind]:14.2f}  {scores.cross_entropy:20.3f}"
            f"  {scores.bits_per_byte:11.3f}  {scores.accuracy:14.1%}"
        )
    print(f"\nA sample from ram:\n\n{result.sample}")


@app.command()
@shared.files
@shared.model_output
@option(
    "--model",
    metavar="KIND",
    help="ram, kn, beam, token-clusters, bit-clusters, gpt, looped or module:Class. [ram]",
)
@shared.vocabulary
@normalize
@shared.effort
@option("--wiring", metavar="FILE", type=PATH, help="A wiring file, or a model to take it from.")
@option("--seed", metavar="N", type=int, help="The same seed gives the same model. [0]")
@option("--order", metavar="N", type=int, help="kn: the longest n-gram. [5]")
@option("--prune", metavar="N,N,...", type=numbers, help="kn: by order, drop counts up to N. [0]")
@option("--orders", metavar="N,N,...", type=numbers, help="beam: orders. [0,1,2,3,4,6,8,12,16]")
@option("--alpha", metavar="X", type=float, help="beam: the count added to each symbol. [0.05]")
@option("--tau", metavar="X", type=float, help="beam: the temperature among orders. [0.1]")
@option("--min-count", metavar="X", type=float, help="beam: the scale of reliability. [1]")
@shared.training
@option("--checkpoint", metavar="FILE", type=PATH, help="gpt, looped: resume from here. [by MODEL]")
@option("--regulate", is_flag=True, help="gpt, looped: add the regulators' terms to the loss.")
@shared.gates
@shared.reading
@shared.resources
@shared.as_json
def fit(files: list[Path], output: Path, own: Any, as_json: bool, **options: Any) -> None:
    """Fit a model on text."""
    started = time.perf_counter()
    fitted = tallylm.fit(files, **with_own(own, shared.regulation(options) | {"output": output}))
    _show_written(fitted, output, started, as_json)


@app.command()
@shared.files
@shared.model_output
@option("--model", metavar="KIND", help="ram, token-clusters or bit-clusters. [ram]")
@option("--method", metavar="NAME", help="tabu, genetic or random. [tabu]")
@option("--seconds", metavar="X", type=float, help="The time for searching and fitting. [300]")
@option("--evaluations", metavar="N", type=int, help="Score N genomes; such a run repeats exactly.")
@option("--fitness", metavar="NAME", help="loss, accuracy or harmonic. [loss]")
@option("--population", metavar="N", type=int, help="Genomes in a round. [tabu 16, others 50]")
@option("--wiring", metavar="FILE", type=PATH, help="Start from this wiring. [the default one]")
@option("--from-random", is_flag=True, help="Start from random wiring.")
@option("--save-wiring", metavar="X.toml", type=PATH, help="Write the wiring that was found.")
@option("--plot", metavar="X.png", type=PATH, help="Draw the run.")
@option("--checkpoint", metavar="FILE", type=PATH, help="Resume from here. [by MODEL]")
@option("--device", metavar="NAME", help="bit-clusters: use PyTorch on cuda, mps or cpu.")
@option("--seed", metavar="N", type=int, help="Where the search's chance starts. [0]")
@shared.vocabulary
@normalize
@shared.effort
@shared.own_settings
@shared.reading
@shared.resources
@shared.as_json
def search(files: list[Path], output: Path, own: Any, as_json: bool, **options: Any) -> None:
    """Find a wiring that suits a text, and fit a model with it."""
    started = time.perf_counter()
    result = tallylm.search_wiring(files, **with_own(own, options | {"output": output}))
    _show_written(result.model, output, started, as_json, **result.summary())


def _show_written(
    model: "tallylm.Model", output: Path, started: float, as_json: bool, **more: Any
) -> None:
    facts = {name: value for name, value in model.info().items() if name != "privacy"}
    seconds = round(time.perf_counter() - started, 2)
    show(facts | more | {"file_bytes": output.stat().st_size, "seconds": seconds}, as_json)


@app.command()
@shared.model
@shared.files
@shared.model_output
@shared.reading
@shared.resources
@shared.as_json
def update(model: str, files: list[Path], output: Path, as_json: bool, **options: Any) -> None:
    """Add text to a model, without its old text."""
    started = time.perf_counter()
    _show_written(tallylm.update(model, files, output, **given(options)), output, started, as_json)


@app.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@option(
    "--tune", metavar="FILE", type=PATH, multiple=True, help="Text that no model was fitted on."
)
@shared.model_output
@option("--fixed", is_flag=True, help="One weight for each model, whatever its confidence.")
@option("--weights", metavar="X,X,...", type=fractions, help="Fixed weights, with no tuning.")
@option("--window", metavar="N", type=int, help="Tune on blocks that start with no context.")
@option("--tune-tokens", metavar="N", type=int, help="Sample at most about N tokens. [50000]")
@option("--seed", metavar="N", type=int, help="The same seed gives the same weights. [0]")
@shared.device
@shared.reading
@shared.as_json
def mix(models: list[str], output: Path, as_json: bool, **options: Any) -> None:
    """Blend models that share a tokenizer."""
    started = time.perf_counter()
    _show_written(tallylm.mix(models, output=output, **given(options)), output, started, as_json)


@app.command()
@shared.model
@shared.model_output
def export(model: str, output: Path, **options: Any) -> None:
    """Convert between .tally and ARPA, or write a wiring as .toml."""
    load(model, options).export(output)


@app.command("eval")
@shared.model
@shared.files
@option("--window", metavar="N", type=int, help="Cut into blocks that start with no context.")
@option("--stride", metavar="N", type=int, help="Start a block every N tokens. [the window]")
@option("--adapt", is_flag=True, help="Let the tables learn from the text as it is scored.")
@shared.running
@shared.recency("on")
@shared.reading
@shared.as_json
def evaluate(model: str, files: list[Path], as_json: bool, **options: Any) -> None:
    """Measure loss, perplexity, bits a byte and accuracy."""
    show(asdict(load(model, options).evaluate(files, **given(options))), as_json)


@app.command()
@shared.model
@shared.files
@option("-o", "--output", metavar="OUT", help="A folder, or a file whose suffix names its format.")
@option("--prefix", metavar="TEXT", help="What the names of the new fields start with. [lm_]")
@shared.running
@shared.recency("off")
@shared.reading
@shared.cluster
def score(model: str, files: list[Path], **options: Any) -> None:
    """Add scores to each line or record."""
    load(model, options).score_files(files, **given(options))


@app.command("filter")
@click.argument("model", metavar="MODEL")
@click.argument("files", metavar="FILE...", nargs=-1, type=PATH)
@option("--tokens", metavar="T", help="For an ARPA file: how to cut text. [word]")
@option("-o", "--output", metavar="OUT", required=True, help="A file, a folder, or -.")
@option("--keep", metavar="FRACTION", type=float, help="Keep this share, the best first.")
@option("--max-bits-per-byte", metavar="X", type=float, help="Drop what scores above X.")
@option("--min-bits-per-byte", metavar="X", type=float, help="Drop what scores below X.")
@option("--dropped", metavar="OUT", help="Save the rest here.")
@option("--by", metavar="FIELD", help="Cut each value of this field on its own.")
@option("--against", metavar="MODEL", help="Rank by the difference from this model's score.")
@option("--reuse-scores", is_flag=True, help="Use an earlier `score`'s. MODEL is then optional.")
@option("--prefix", metavar="TEXT", help="What the names of those fields start with. [lm_]")
@option("--keep-repetitive", is_flag=True, help="Do not drop degenerate repetition.")
@shared.running
@shared.recency("off")
@shared.reading
@shared.cluster
@shared.as_json
def filter_(
    model: str, files: list[Path], against: str | None, as_json: bool, **options: Any
) -> None:
    """Keep the records that a model finds most like its text."""
    from tallylm.api.model import names_model

    if options["reuse_scores"] and not names_model(model):
        needing_model = {"against": against} | {
            name: options.pop(name) for name in ("tokens", "loops", "device", "recency")
        }
        if extra := given(needing_model):
            raise click.UsageError(f"--{min(extra)} needs MODEL")
        del options["reuse_scores"]
        report = tallylm.filter_scored([Path(model), *files], **given(options))
    elif not files:
        raise click.UsageError("name a MODEL and at least one FILE")
    else:
        rival = shared.load_rival(against, options) if against else None
        report = load(model, options).filter(files, against=rival, **given(options))
    with redirect_stdout(
        sys.stderr if "-" in (options["output"], options["dropped"]) else sys.stdout
    ):
        show_filter_report(asdict(report), as_json)


@app.command()
@shared.model
@option("--prompt", metavar="TEXT", default="", help="The text to continue.")
@option("--length", metavar="TOKENS", type=int, help="How many tokens to add. [200]")
@option("--temperature", metavar="X", type=float, help="0 takes the likeliest token. [0.8]")
@option("--top-k", metavar="K", type=int, help="Keep the K likeliest tokens.")
@option("--top-p", metavar="P", type=float, help="Keep the likeliest tokens up to mass P.")
@option("--min-p", metavar="P", type=float, help="Drop tokens below P times the likeliest.")
@option("--dry", metavar="X", type=float, help="DRY: the penalty for extending a repeat; try 0.8.")
@option("--dry-base", metavar="X", type=float, help="How fast it grows with the repeat. [1.75]")
@option("--dry-allowed", metavar="N", type=int, help="The longest repeat that is free. [2]")
@option("--chat/--no-chat", default=None, help="Use the chat template. [if the model has one]")
@option("--system", metavar="TEXT", help="A system prompt, such as `tallylm rules` prints.")
@option("--regulate", is_flag=True, help="Watch for loops and drift, and rewind past them.")
@option("--anchor", "anchors", metavar="TEXT", multiple=True, help="A term to hold to. Repeatable.")
@option(
    "--trace", metavar="FILE", type=PATH, help="Record what the gates saw, for `tallylm trace`."
)
@shared.gates
@option("--embedder", metavar="NAME", help="tfidf or hf:NAME. [MiniLM for hf: models, else tfidf]")
@option("--checker", metavar="hf:NAME", help="An entailment model, to notice contradictions.")
@option("--good-text", metavar="FILE", type=shared.text_in, help="Calibrate the gates on this.")
@option("--allow-loops", is_flag=True, help="Let the text repeat itself word for word.")
@option("--seed", metavar="N", type=int, help="The same seed gives the same text.")
@shared.running
@shared.recency("off")
def generate(model: str, prompt: str, **options: Any) -> None:
    """Continue a prompt."""
    options = shared.regulation(options)
    pieces = load(model, options).stream(prompt, **given(options))
    watched = sys.stdout.isatty()
    sys.stdout.write(prompt if watched else "")
    for piece in pieces:
        print(piece, end="", flush=watched)
    print()


@app.command()
@shared.model
@shared.files
@shared.page_output
@option("--color/--no-color", default=None, help="Colour the text. [on a terminal]")
@shared.running
@shared.recency("on")
@shared.reading
@shared.as_json
def explain(
    model: str, files: list[Path], color: bool | None, as_json: bool, **options: Any
) -> None:
    """Colour a text, or a trace of `generate`, by surprise."""
    explanation = load(model, options).explain(files, **given(options))
    show_explanation(explanation, as_json, color, options["output"])


@app.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@option("--on", metavar="FILE", type=PATH, multiple=True, required=True, help="The test text.")
@option(
    "--train",
    metavar="FILE",
    type=PATH,
    multiple=True,
    help="Fit kinds such as kn,order=3 on this.",
)
@shared.page_output
@option("--window", metavar="BYTES", type=int, help="Cut into blocks that start with no context.")
@option("--tokens", metavar="T", help="For the kinds that are fitted, and for ARPA files.")
@option("--seed", metavar="N", type=int, help="For the kinds that are fitted. [0]")
@shared.device
@shared.recency("on")
@shared.reading
@shared.as_json
def compare(as_json: bool, **options: Any) -> None:
    """Set models side by side on the same bytes."""
    show_comparison(tallylm.compare(**given(options)), as_json)


@app.command()
@click.argument("file", type=PATH)
def trace(file: Path) -> None:
    """Show what the regulators did in a run of `generate --trace`."""
    print(*tallylm.trace_lines(tallylm.read_trace(file)), sep="\n")


@app.command()
@shared.gates
def rules(**options: Any) -> None:
    """Print the regulators as a system prompt."""
    print(tallylm.prompt_rules(tallylm.Regulation.of(**shared.gate_settings(options))))


@app.command()
@shared.model
@shared.as_json
def info(model: str, as_json: bool, **options: Any) -> None:
    """Describe a model."""
    show(load(model, options).info(), as_json)


@app.command()
@click.argument("name", required=False)
@option("--list", "listing", is_flag=True, help="Name the tasks.")
@option("-o", "--output", metavar="FOLDER", type=PATH, help="For JSON and plots. [NAME-results]")
@option("--data", metavar="FOLDER", type=PATH, help="The folder that holds the task's files.")
@option("--seeds", metavar="N", type=int, help="How many runs.")
@option("--seed", metavar="N", type=int, help="The first seed. [0]")
@option("--examples", metavar="N", type=int, help="Test examples in each generated split.")
@option("--control", metavar="NAME", help="Weightless tasks: erased, shuffled or renamed.")
@option("--variant", metavar="NAME", help="brackets: first-error, balanced or three-errors.")
@option("--train", metavar="FILE", type=PATH, help="custom: records with `prompt` and `answer`.")
@option("--test", metavar="FILE", type=PATH, help="custom: the same, to test on.")
@option("--tokens", metavar="char|word", help="custom: how to cut them. [char]")
@option("--model", metavar="KIND", help="looped or gpt [looped]; for drift, a MODEL [GPT-2].")
@shared.training
@option("--threads", metavar="N", type=int, help="How many cores. [all]")
@shared.cluster
@shared.as_json
def task(name: str | None, listing: bool, own: Any, as_json: bool, **options: Any) -> None:
    """Train and test on a benchmark task."""
    from tallylm.tasks.base import free_folder

    if listing:
        show(tallylm.list_tasks(), as_json)
    elif name is None:
        raise click.UsageError("name a task; --list shows them")
    else:
        options = with_own(own, options)
        options.setdefault("output", free_folder(name, options))
        show_task(asdict(tallylm.task(name, **options)), as_json)
