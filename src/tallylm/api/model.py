"""`Model`, which users hold."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from tallylm._base.arrays import Array
from tallylm._base.errors import OptionError, require
from tallylm._base.options import given, method_takes
from tallylm._io.files import Output, refuse_overwriting
from tallylm._io.urls import AnyPath, as_path, size_of_file
from tallylm.api.corpus import annotate_files, by_bits, filtered
from tallylm.api.opened import Opened
from tallylm.api.options.corpus import (
    AnswerFilesOptions,
    AnswerOptions,
    FilterOptions,
    ScoreFilesOptions,
)
from tallylm.api.options.fitting import UpdateOptions
from tallylm.api.options.generating import (
    CompleteOptions,
    CursorOptions,
    GenerateOptions,
    NextTokenOptions,
)
from tallylm.api.options.loading import RunOptions
from tallylm.api.options.scoring import (
    EvaluateOptions,
    ExplainOptions,
    ScoreOptions,
    TokenScoresOptions,
)
from tallylm.api.reading import learning_with, reading_with, updated
from tallylm.api.scoring import score, separation
from tallylm.api.storage import (
    Origin,
    detached,
    identity_of,
    write_model,
    write_wiring,
)
from tallylm.corpus.score import Annotator
from tallylm.evaluation.metrics import Evaluation, adaptation_of, evaluate
from tallylm.evaluation.scores import Scorer, Scores, score_line
from tallylm.interface import LanguageModel, State
from tallylm.text.documents import Documents
from tallylm.text.formats.readers import Inputs, only_string, read_inputs
from tallylm.text.framing import check_same_folding, check_window, last_window, prompt_tokens
from tallylm.text.tokenizers import Tokenizer

# Explaining, filtering and generating are imported on first use, so that scoring starts sooner.
if TYPE_CHECKING:
    from tallylm.analysis.explanation import Explanation
    from tallylm.api.cursor import Cursor
    from tallylm.corpus.report import FilterReport
    from tallylm.decoding.completion import Completion
    from tallylm.evaluation.token_scores import ScoredToken

_RECOVERABLE = "Training text can be recovered from this model. Share it as you would the text."


@dataclass(frozen=True, eq=False, repr=False)
class Model(Opened):
    """A fitted or loaded model. It never changes, and threads may share it.

    Get one from `fit`, `load` or `mix`. Wherever a method takes `texts`, a string is a document
    and a `Path` is a file or folder. The methods' examples use this model:

    Examples:
        >>> model = tallylm.fit(["the cat sat", "the dog sat", "the cat ran"], "kn", order=2)
        >>> model.kind, model.info()["training_tokens"]
        ('kn', 12)
    """

    core: LanguageModel
    origin: Origin
    chosen: tuple[tuple[str, Any], ...] = ()  # from `with_options`
    bases: dict[AnyPath, str] = field(default_factory=dict)  # the file that it is an update of
    loaded_with: Mapping[str, Any] = field(default_factory=dict)  # what `load` was given
    _scorers: dict[bool | None, "Model"] = field(default_factory=dict, init=False)
    _idle_cursors: list["Cursor"] = field(default_factory=list, init=False)  # for `complete`

    @property
    def kind(self) -> str:
        """The name of its kind, such as `ram` or `kn`."""
        return self.origin.kind

    @property
    def name(self) -> str:
        """What tables and pages call it: its file's name, or else its kind."""
        unnamed = self.tokenizer.spec if self.core.pretrained else self.kind
        return self.path.name if self.path else unnamed

    @property
    def tokenizer(self) -> Tokenizer:
        """What turns text into token ids."""
        return self.core.tokenizer

    @property
    def vocabulary(self) -> Sequence[str]:
        """The text of each token, by id."""
        return self.tokenizer.vocabulary

    @method_takes(EvaluateOptions)
    def evaluate(self, texts: Inputs, **keywords: Any) -> Evaluation | Any:
        """Measure loss, perplexity, bits a byte and accuracy, as one result for all the text.

        With labels it gives a `Separation` instead: how well `filter` would tell them apart.

        Examples:
            >>> result = model.evaluate(["the dog ran"])
            >>> result.tokens, round(result.perplexity, 1)
            (4, 5.3)
        """
        options = EvaluateOptions(texts=texts, **keywords)
        if options.label is not None or options.labels is not None:
            return separation(self._paired(options.against, options.recency), options)
        with self._unchanged(), reading_with(options, self.origin.docs, texts) as reading:
            core = self._core(options.recency, True)
            batches, sketch = read_inputs(texts, reading, "Evaluating"), self.origin.sketch
            learner = adaptation_of(core, self.origin.tokens or 0) if options.adapt else None
            return evaluate(
                core, batches, reading.docs, options.window, options.stride, sketch, learner
            )

    @method_takes(ScoreOptions)
    def score(self, texts: Inputs, **keywords: Any) -> Scores:
        """Score each string, and each line or record of a file. Pass many at once for speed.

        Examples:
            >>> fluent, shuffled = model.score(["the dog sat", "sat dog the"]).log_prob
            >>> bool(fluent > shuffled)
            True
            >>> model.score([" sat", " ran"], context="the dog", end=False).log_prob.argmax().item()
            0
        """
        if not keywords and (text := only_string(texts)) is not None:
            with self._unchanged():
                if scores := score_line(self._scorer(None).running, text):
                    return scores
        options = ScoreOptions(texts=texts, **keywords)
        return score(self._paired(options.against, options.recency), options, keywords)

    @method_takes(TokenScoresOptions)
    def token_scores(self, text: str, **keywords: Any) -> "list[ScoredToken]":
        """Each token of a string, with its offsets. Their scores add up to `score(end=False)`.

        Examples:
            >>> tokens = model.token_scores("the cat flew")
            >>> worst = min(tokens, key=lambda token: token.log_prob)
            >>> worst.text, worst.start, worst.end
            ('flew', 8, 12)
        """
        from tallylm.evaluation.token_scores import token_scores

        options = TokenScoresOptions(text=text, **keywords)
        core = self._scorer(options.recency).running
        with self._unchanged():
            return token_scores(core, text, options.context, options.end, options.top)

    @method_takes(CompleteOptions)
    def complete(
        self, prompt: str = CompleteOptions.prompt, k: int = CompleteOptions.k, **keywords: Any
    ) -> "list[Completion]":
        """The likeliest whole words: those that finish the word begun, or else the next.

        Examples:
            >>> [word.text for word in model.complete("the cat ", k=2)]
            ['sat', 'ran']
        """
        options = CompleteOptions(prompt=prompt, k=k, **keywords)
        idle = self._scorer(options.recency)._idle_cursors
        try:
            cursor = idle.pop()
        except IndexError:
            cursor = self.cursor(recency=options.recency)
        cursor.replace(options.prompt)
        words = cursor.complete(options.k)
        idle.append(cursor)
        return words

    @method_takes(CursorOptions)
    def cursor(self, prompt: str = CursorOptions.prompt, **keywords: Any) -> "Cursor":
        """A text to type at, which the model need not read again at each keystroke.

        Examples:
            >>> cursor = model.cursor("the ")
            >>> cursor.type("d")
            >>> cursor.complete()[0].text
            'dog'
        """
        from tallylm.api.cursor import Cursor

        options = CursorOptions(prompt=prompt, **keywords)
        self.check_files()
        self.tokenizer.check_spelling()
        cursor = Cursor(self._scorer(options.recency).running, Opened(watches=self.watches))
        cursor.replace(options.prompt)
        return cursor

    @method_takes(ExplainOptions)
    def explain(
        self, texts: Inputs, output: Output | None = None, **keywords: Any
    ) -> "Explanation":
        """Give each token's surprise, its alternatives, and what decided it.

        The file of a regulators' trace gives that run's text, with what was dropped.

        Examples:
            >>> explanation = model.explain("the cat flew")
            >>> explanation.texts[explanation.bits.argmax()].strip()
            'flew'
        """
        from tallylm.api.explanation import explained

        options = ExplainOptions(texts=texts, output=output, **keywords)
        with self._unchanged(), reading_with(options, self.origin.docs, texts) as reading:
            return explained(self._core(options.recency, True), self.name, texts, reading, output)

    @method_takes(ScoreFilesOptions)
    def score_files(self, files: Inputs, output: Output | None = None, **keywords: Any) -> None:
        r"""Write each record with its scores. In a folder, a rerun skips the finished files.

        Examples:
            >>> _ = Path("lines.txt").write_text("the cat sat\n")
            >>> model.score_files("lines.txt", "scored.jsonl")
            >>> json.loads(Path("scored.jsonl").read_text())["lm_tokens"]
            4
        """
        options = ScoreFilesOptions(files=files, output=output, **keywords)
        refuse_overwriting([self.path] if self.path else [], [as_path(output) if output else None])
        scorer, prefix = self._paired(options.against, options.recency), options.prefix
        typical = scorer.of_nothing().columns(prefix)
        annotator = Annotator(partial(scorer.columns, prefix), typical, "Scoring")
        annotate_files(options, annotator, partial(_identity_of, scorer))

    @method_takes(AnswerOptions)
    def answer(self, texts: Inputs, **keywords: Any) -> list[str | None]:
        """What the program of `fit(answer=...)` gives for each text, or None where it has nothing.

        Examples:
            >>> words = "stone paper scissors lizard well fire water sponge".split()
            >>> pairs = [{"text": word, "back": word[::-1]} for word in words]
            >>> tallylm.fit(pairs, answer="back").answer(["spock", ""])
            ['kcops', None]
        """
        from tallylm.api.answering import answers

        with self._unchanged():
            return answers(self.core, AnswerOptions(texts=texts, **keywords))

    @method_takes(AnswerFilesOptions)
    def answer_files(self, files: Inputs, output: Output | None = None, **keywords: Any) -> None:
        r"""Write each record with its `answer`. In a folder, a rerun skips the finished files.

        Examples:
            >>> pairs = [{"text": word, "twice": 2 * word} for word in ("ab", "cde", "fghi", "j")]
            >>> _ = Path("lines.txt").write_text("cab\n")
            >>> tallylm.fit(pairs, answer="twice").answer_files("lines.txt", "answered.jsonl")
            >>> json.loads(Path("answered.jsonl").read_text())["lm_answer"]
            'cabcab'
        """
        from tallylm.api.answering import write_answers

        options = AnswerFilesOptions(files=files, output=output, **keywords)
        refuse_overwriting([self.path] if self.path else [], [as_path(output) if output else None])
        with self._unchanged():
            write_answers(self.core, options, self._identity)

    @method_takes(FilterOptions)
    def filter(
        self, files: Inputs, output: Output | None = None, **keywords: Any
    ) -> "FilterReport":
        r"""Copy the records with the fewest bits a byte, unchanged, and say how many went where.

        With no `output`, it takes strings and tables too, and the report holds those that stay.

        Examples:
            >>> _ = Path("lines.txt").write_text("zebra quagga\nthe cat sat\n")
            >>> model.filter("lines.txt", "best.txt", keep=0.5).kept, Path("best.txt").read_text()
            (1, 'the cat sat\n')
        """
        options = FilterOptions(files=files, output=output, **keywords)
        scorer = self._paired(options.against, options.recency)
        rating = by_bits(options, scorer, options.reuse_scores)
        return filtered(options, rating, partial(_identity_of, scorer))

    @method_takes(GenerateOptions)
    def generate(self, prompt: str = GenerateOptions.prompt, **keywords: Any) -> str:
        """Write the text that follows the prompt.

        Examples:
            >>> model.generate("the", length=2, temperature=0)
            ' cat sat'
        """
        return "".join(self._pieces(GenerateOptions(prompt=prompt, **keywords)))

    @method_takes(GenerateOptions)
    def stream(self, prompt: str = GenerateOptions.prompt, **keywords: Any) -> Iterator[str]:
        """`generate`, a piece at a time.

        Examples:
            >>> list(model.stream("the", length=2, temperature=0))
            [' cat', ' sat']
        """
        return self._pieces(GenerateOptions(prompt=prompt, **keywords))

    def _pieces(self, options: GenerateOptions) -> Iterator[str]:
        from tallylm.api.generation import ended, generate

        self.check_files()
        pieces = generate(self._core(options.recency, False), self.name, options)
        pieces = ended(pieces, options, by_lines=self.tokenizer.unit == "line")
        return self._checked(pieces) if self.watches else pieces

    def _checked(self, pieces: Iterator[str]) -> Iterator[str]:
        for piece in pieces:
            self.check_files()
            yield piece

    @method_takes(NextTokenOptions)
    def next_log_probs(self, prompt: str = NextTokenOptions.prompt, **keywords: Any) -> Array:
        """Natural logs over `vocabulary`: what `evaluate` would give the token after the prompt.

        Examples:
            >>> model.vocabulary[model.next_log_probs("the dog").argmax()]
            'sat'
        """
        from tallylm.decoding.generation import state_after

        options = NextTokenOptions(prompt=prompt, **keywords)
        window, stride = options.window, options.stride
        check_window(window, stride)
        tokens = prompt_tokens(self.tokenizer, prompt)
        context = last_window(tokens, int(self.tokenizer.unit != "stream"), window, stride)
        with self._unchanged():
            return state_after(self._core(options.recency, True), context).next_log_probs()

    def log_probs(self, docs: Documents) -> Array:
        """The batch path on token ids: the natural log of each token's probability.

        Examples:
            >>> from tallylm.text.documents import Documents
            >>> ids = np.array([model.vocabulary.index(word) for word in ("the", "cat")], np.int32)
            >>> docs = Documents(ids, offsets=np.array([0, 2]), given=np.array([0]))
            >>> bool(np.isclose(model.log_probs(docs)[1], model.next_log_probs("the")[ids[1]]))
            True
        """
        if not docs.are_within(size := len(self.tokenizer)):
            raise OptionError(f"a token is outside the vocabulary of {size}")
        with self._unchanged():
            return self.running.log_probs(docs)

    def start(self) -> State:
        """The step path on token ids: a state with no context, to push tokens onto.

        Examples:
            >>> state = model.start()
            >>> state.push(model.vocabulary.index("dog"))
            >>> model.vocabulary[state.next_log_probs().argmax()]
            'sat'
        """
        with self._unchanged():
            return self.running.start()

    @method_takes(RunOptions)
    def with_options(self, **keywords: Any) -> "Model":
        """The same model with other run-time settings.

        Examples:
            >>> ram = tallylm.fit("the cat sat on the mat", effort="fast")
            >>> ram.with_options(recency=False).evaluate("the mat").protocol["recency"]
            False
        """
        settings = RunOptions(**keywords).settings or {}
        changes = {name: keywords[name] for name in keywords if name != "settings"} | {**settings}
        unknown = changes.keys() - {"recency", "device", *self.core.runtime_options()}
        require(not unknown, f"this {self.kind} model has no option {min(unknown, default='')!r}")
        chosen = tuple(given(dict(self.chosen) | changes).items())
        self.core.with_options(**dict(chosen))  # refuses a bad value now
        return replace(self, chosen=chosen)

    def info(self) -> dict[str, Any]:
        """The model's facts, as `tallylm info --json` prints them.

        Examples:
            >>> model.info()["tokenizer"], model.info()["order"]
            ('word', 2)
        """
        sketch = self.origin.sketch
        facts = {
            "model": self.kind,
            "tokenizer": self.tokenizer.spec,
            "normalize": self.tokenizer.normalization,
            "vocabulary": len(self.tokenizer),
            "docs": self.origin.docs,
            "training_tokens": self.origin.tokens,
            "training_bytes": sketch and sketch.size,
            **self.core.describe(),
        }
        if self.path:
            facts["file_bytes"] = size_of_file(self.path)
        return facts | ({"privacy": _RECOVERABLE} if sketch or self.core.reveals_text else {})

    def save(self, path: Output) -> None:
        """Write a `.tally` file, or ARPA if the name ends in `.arpa`, compressed or not.

        Whatever happens, `path` holds a whole model or what it held before.

        Examples:
            >>> model.save("pets.tally")
            >>> tallylm.load("pets.tally").name
            'pets.tally'
        """
        if self.path and "order" in self.loaded_with:  # its longer n-grams would be lost
            refuse_overwriting([self.path], [as_path(path)])
        with self._unchanged():
            write_model(as_path(path), self.core, self.origin, self.bases)

    def export(self, path: Output) -> None:
        """`save`, or write the model's wiring alone if the name ends in `.toml`.

        Examples:
            >>> model.export("pets.arpa")
            >>> "ngram 2=8" in Path("pets.arpa").read_text()
            True
        """
        if as_path(path).suffix.lower() == ".toml":
            write_wiring(as_path(path), self.kind, self.wiring())
        else:
            self.save(path)

    def wiring(self) -> Mapping[str, Any]:
        """What each neuron reads, as `fit` takes it.

        Examples:
            >>> tallylm.fit("the cat sat", "bit-clusters", context=2).wiring()["context"]
            2
        """
        if (settings := self.core.wiring_settings()) is None:
            raise OptionError(f"a {self.kind} model has no wiring")
        return settings

    @method_takes(UpdateOptions)
    def update(self, texts: Inputs, **keywords: Any) -> "Model":
        """A new model that has also learned from this text. The old text is not needed.

        Examples:
            >>> "bird" in model.update(["the bird sat"]).vocabulary, "bird" in model.vocabulary
            (True, False)
        """
        options = UpdateOptions(texts=texts, **keywords)
        with self._unchanged(), learning_with(options, self.origin.docs, texts) as reading:
            core, origin = updated(self.core, self.origin, texts, reading, options.seed)
            core = detached(core, origin) if self.watches else core
        bases = {self.path.resolve(): self.checksum} if self.path and self.checksum else {}
        return Model(core, origin, chosen=self.chosen, bases=bases | self.bases)

    def _settings(self, recency: bool | None, default: bool) -> dict[str, Any]:
        """The call's `recency` comes first, then that of `with_options`, then the default."""
        settings = {"recency": default, **dict(self.chosen)}
        return settings if recency is None else settings | {"recency": recency}

    def _core(self, recency: bool | None, default: bool) -> LanguageModel:
        return self.core.with_options(**self._settings(recency, default))

    @cached_property
    def running(self) -> LanguageModel:
        """`core` under the chosen settings."""
        return self._core(None, True)

    def _scorer(self, recency: bool | None) -> "Model":
        """This model as `score` runs it. Unlike its core, a model goes to a cluster as its path."""
        if recency not in self._scorers:
            chosen = tuple(self._settings(recency, False).items())
            self._scorers[recency] = replace(self, chosen=chosen)
        return self._scorers[recency]

    def _paired(self, against: "Model | None", recency: bool | None) -> Scorer:
        problem = "--against takes a Model, which `load` gives"
        require(isinstance(against, Model | None), problem)
        if against:
            check_same_folding([each.tokenizer.normalization for each in (self, against)])
        return Scorer(self._scorer(recency), against._scorer(recency) if against else None)

    def _identity(self) -> object:
        settings = sorted(pair for pair in self.chosen if pair[0] != "device")
        return identity_of(self.core, self.origin, self.checksum), settings

    def __reduce__(self) -> tuple[Any, ...]:
        """A loaded model pickles as its path, which each process opens for itself."""
        from tallylm.api.pickling import reduced

        return reduced(self)

    def __repr__(self) -> str:
        return f"<tallylm.Model {self.kind}, {len(self.tokenizer):,} {self.tokenizer.spec} tokens>"


def _identity_of(scorer: Any) -> object:
    return [model._identity() for model in (scorer.model, scorer.against) if model]
