"""A trained model on a mesh: what the scorer, the evaluation, the report and the server share."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxrm.checkpoints.opening import is_run_or_checkpoint
from jaxrm.data import verdict_prompt
from jaxrm.data.config import DataConfig
from jaxrm.data.example import Example
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.forms import Form, with_line_breaks
from jaxrm.data.layouts.texts import TEXT
from jaxrm.data.order import prefix_order
from jaxrm.data.prepare import load_examples
from jaxrm.data.record import as_json
from jaxrm.data.sources.datasets import is_dataset
from jaxrm.data.sources.source import is_frame
from jaxrm.data.tokenization.examples import to_score
from jaxrm.data.tokenization.mode import Purpose, TokenizationMode, Turns
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts
from jaxrm.hf import fingerprints
from jaxrm.hf.definition import ModelDefinition
from jaxrm.inference.held_out import HeldOut
from jaxrm.inference.lines import Lines, Reduce, metadata_of, usual_reduce
from jaxrm.inference.notices import PER_REQUEST_OPTIONS, WarningCounter
from jaxrm.inference.runners import NAME_A_REFERENCE, Runner, check_reference, log_ratios, run_apart
from jaxrm.loading.model import Model
from jaxrm.loading.opening import as_judge, open_trained
from jaxrm.loading.options import DeviceOptions, ScoreOptions
from jaxrm.models.forward import Result, ShardedForward, Weights
from jaxrm.parallel import runtime
from jaxrm.parallel.sharding import AUTO, MeshShape
from jaxrm.planning import sizes
from jaxrm.planning.planner import Planner
from jaxrm.sections import checked_argument
from jaxrm.storage.paths import locate

WINDOW = 8192
"""How many examples of a source are sorted together for their common starts, and held at once."""


class InferenceEngine:
    """A model that is ready to score: its tokenization, its planner and, once needed, its weights.

    Making one loads no weights, so that a mistake in the data is reported without a wait.
    """

    def __init__(self, model: str | Path | Model, **options: Any) -> None:
        """Open `model`, or share the arrays of a `Model`. `options` are those of `ScoreOptions`."""
        self.options = asked = ScoreOptions(**options)
        self._live = model if isinstance(model, Model) else None
        if self._live:
            _refuse_loading_options(asked)
            self.name, self.planner = "The model", self._live.setup.planner
            self.trained = self._live.as_trained()
        else:
            self._open(str(model))
        if asked.verdict_tokens or asked.verdict_prompt is not None or asked.pairwise:
            verdict = asked.verdict_tokens, asked.verdict_prompt, asked.pairwise
            self.trained = as_judge(self.trained, *verdict)
        self.score_spec = self.trained.score_spec
        self.output_names = ("score",) if self.score_spec.is_judge else self.score_spec.outputs
        self.answers_questions = self.definition.can_judge
        """Whether it is asked a record's rubric and questions, as any causal LM can be."""
        if asked.temperature is not None:
            if not self.answers_questions or asked.reference:
                raise UserError(f"--temperature is for a judge, and {self.name} is none.")
            self.score_spec = dataclasses.replace(self.score_spec, temperature=asked.temperature)
        if asked.weights is not None:
            self.score_spec, self.output_names = self.score_spec.weighted(asked.weights), ("score",)
        self._asked = {name: getattr(asked, name) for name in PER_REQUEST_OPTIONS}
        changes = _given(
            max_length=asked.max_length,
            truncate=asked.truncate,
            as_chat=asked.as_chat,
            allow_omissions=asked.allow_omissions,
            step_separator=asked.step_separator and with_line_breaks(asked.step_separator),
        )
        self.tokenization = self.trained.tokenization.but(TokenizationMode(), **changes)
        self._tokenizations: dict[tuple[Any, ...], Tokenization] = {}
        self._weights: Weights | None = None
        self._models, self._longest = 1, 0
        """The number of models, and the longest text, that the mesh has room for."""
        self._choose_mesh()
        self.reference: InferenceEngine | None = None
        if asked.reference:
            self.use_reference(asked.reference)

    def _open(self, name: str) -> None:
        asked, self.name = self.options, name
        mesh = runtime.start(asked.mesh, asked.cpu_devices)
        dtype = runtime.Hardware.of(mesh).compute_type(asked.dtype)
        self.trained = open_trained(name, base=asked.base, quantize=asked.quantize)
        changes = _given(attention=asked.attention, matmul=asked.matmul)
        definition = self.trained.definition.for_inference(dtype, MeshShape.of(mesh).tp, **changes)
        self.planner = Planner.on(mesh, definition, dtype)

    @property
    def definition(self) -> ModelDefinition:
        return self.planner.definition

    @property
    def mesh(self) -> Mesh:
        return self.planner.mesh

    @property
    def _may_move(self) -> bool:
        return self.options.mesh == AUTO and not self._live

    def _choose_mesh(self) -> None:
        if self._may_move:
            planner = self.planner.rearranged(
                self.planner.scoring_mesh(self._longest, self._models)
            )
            if planner is not self.planner:
                self.planner, self._weights = planner, None

    def make_room(self, longest: int) -> None:
        """Move to another mesh, if none was named and a text needs that. Weights are read again."""
        if longest > self._longest:
            self._longest = sizes.row_class(longest)
            self._choose_mesh()

    def arrange_for_generation(self) -> None:
        """Move to the mesh that suits sampling, if none was named. Call it before `weights`."""
        if self._may_move:
            shape, dtype = self.planner.generating_mesh(), self.planner.dtype
            mesh = self.planner.rearranged(shape).mesh
            self.planner = Planner.on(mesh, self.definition.for_inference(dtype, shape.tp), dtype)

    def use_reference(self, name: str | Path) -> None:
        """Score by the log-ratio to another model, which is quantized if this one's base is."""
        if self.has_head or self.definition.extension:
            raise UserError(f"--reference is for a causal LM, and {self.name} is none.")
        config = self.definition.config
        as_nf4 = config.quantize == "nf4" and not is_run_or_checkpoint(locate(name))
        devices = DeviceOptions.among(self.options)
        if self._live:
            devices = {
                "cpu_devices": self._live.setup.config.cpu_devices,
                "dtype": self.planner.dtype.name,
                "matmul": config.matmul,
            }
        quantize = "nf4" if as_nf4 else None
        reference = InferenceEngine(name, quantize=quantize, attention=config.attention, **devices)
        check_reference(self.trained, reference.trained, str(name))
        self.reference, self.answers_questions = reference, False
        for engine in (self, reference):
            engine._models = 2
            engine._choose_mesh()

    @property
    def has_head(self) -> bool:
        """Whether it gives scores at tokens. A judge's head is some rows of its LM head."""
        return self.definition.head is not None or self.score_spec.is_judge

    @property
    def gives_scores(self) -> bool:
        """Whether labels can judge it: it has a head, or a reference in place of one."""
        return self.has_head or self.reference is not None

    def require_scores(self, of_questions: bool = False) -> None:
        """Refuse a model that can't score any text, unless answers `of_questions` will do."""
        if self.definition.extension:
            raise UserError(f"{self.name} is a document encoder: use `jaxrm generate` or `eval`.")
        if self.why_no_score and not (of_questions and self.answers_questions):
            raise UserError(f"{self.why_no_score}.")

    @property
    def why_no_score(self) -> str:
        """Why a text without questions has no score, or "". An LM has one only if tuned here."""
        spec, by_reference = self.score_spec, NAME_A_REFERENCE.removesuffix(".")
        ask = (
            "Give the record a `rubric` or `questions`, or ask for a verdict with --verdict-prompt"
        )
        if spec.is_judge and not spec.gives_verdicts:
            return f"{self.name} is a judge that has no question of its own. {ask}"
        if self.gives_scores:
            return ""
        if spec.scale == "log_ratio":
            return f"{self.name} was trained with DPO. {by_reference}"
        if not spec.tokens_known:
            return (
                f"{self.name} is a causal LM with no head to score with. {ask} or "
                f"--verdict-tokens No Yes. {by_reference}"
            )
        return ""

    @property
    def prompt_columns(self) -> tuple[str, ...]:
        """The columns that the verdict's prompt names."""
        return verdict_prompt.columns_of(self.score_spec.question)

    def describe_scores(self) -> dict[str, Any]:
        """Return what a search must know of the scores. A server's /health says the same."""
        own = self.tokenization
        return {
            "outputs": list(self.output_names),
            "max_length": own.settings.max_length,
            "score_spec": self.score_spec.to_json(),
            "terminator": own.terminator,
            "step_separator": own.settings.step_break or own.settings.step_separator,
            "answers_questions": self.answers_questions,
            "prompt_columns": list(self.prompt_columns),
        }

    def identity(self) -> dict[str, Any]:
        """Return the fingerprints that tell this model from another of its name."""
        return {
            "weights": fingerprints.of_weights(self.trained),
            "tokenizer": fingerprints.of_tokenizer(self.tokenization.tokenizer),
            "--quantize": self.definition.config.quantize,
        }

    def scoring_identity(self) -> dict[str, Any]:
        """Return `identity`, and every option that changes a score by more than rounding."""
        chosen = ScoreOptions.among(self.options)
        for name in (*DeviceOptions.among(self.options), "attention", "base", "allow_omissions"):
            del chosen[name]
        for name in ("max_length", "truncate", "as_chat"):
            chosen[name] = getattr(self.tokenization.settings, name)
        chosen["special_tokens"] = "text" if chosen["special_tokens"] == "text" else "parse"
        chosen["matmul"] = self.definition.config.matmul
        chosen["reference"] = self.reference and self.reference.identity()
        flags = {f"--{name.replace('_', '-')}": value for name, value in chosen.items()}
        return as_json(flags) | self.identity()

    def reduce_for(self, asked: Reduce | None) -> Reduce | None:
        """Return how step scores become one score, or None if a text is read at its last token."""
        checked_argument("reduce", asked, Reduce | None)
        return asked or usual_reduce(self.score_spec)

    @property
    def reading_limit(self) -> int:
        """The most tokens in a record's text. A model from elsewhere may fill its context.

        A server and a search set their rows up beforehand, and keep to the tokenization's limit.
        """
        if self.score_spec.tokens_known or self.options.max_length is not None:
            return self.tokenization.settings.max_length
        return min(
            engine.definition.spec.context for engine in filter(None, (self, self.reference))
        )

    def tokenization_for(
        self,
        reduce: Reduce | None = None,
        *,
        steps: bool = True,
        turns: Turns = "none",
        scoring: bool = True,
        **changes: Any,
    ) -> Tokenization:
        """Return how texts become the tokens that are scored, for every command and route.

        `changes` override settings, such as `truncate`. Without `steps`, no response is split.
        Without `scoring`, a causal LM takes texts that it has no score for, to predict them.
        """
        score_spec, asked = self.score_spec, self._asked | _given(**changes)
        splits = score_spec.rates_unfinished and not score_spec.rates_turns
        at_steps = steps and splits and self.reduce_for(reduce)
        guessed = not score_spec.tokens_known
        has_template = bool(self.tokenization.tokenizer.chat_template) and self.has_head
        may_be_plain = asked["as_chat"] is False or score_spec.rates_steps  # As TRL's steps are.
        scores: Purpose = "score_steps" if at_steps else "score_text"
        mode = TokenizationMode(
            purpose=scores if self.has_head else "predict_tokens",
            ending=score_spec.ending,
            pad_id=score_spec.pad_id,
            question=score_spec.question,
            turns="response" if self.reference else turns,
            keeps_responses=asked["truncate"] is None,
            from_elsewhere=guessed,
            expects_chats=has_template and guessed and not may_be_plain,
            is_judge=self.answers_questions,
            words=score_spec.words,
            needs_questions=self.why_no_score if scoring or self.has_head else "",
            pairwise=self.options.pairwise,
        )
        if (key := (mode, *asked.values())) not in self._tokenizations:
            self._tokenizations[key] = self.tokenization.but(mode, **_given(**asked))
        return self._tokenizations[key]

    def read(
        self,
        records: Any,
        *,
        scoring: bool,
        reduce: Reduce | None = None,
        turns: Turns = "none",
        **options: Any,
    ) -> ExampleSet:
        """Tokenize records. `options` are fields of `DataConfig`, such as `layout`."""
        kinds, tokenization = options.pop("kinds", None), self.tokenization
        if not self.definition.extension:
            tokenization = self.tokenization_for(
                reduce, turns=turns, scoring=scoring, max_length=self.reading_limit
            )
        is_held_out = isinstance(records, HeldOut)
        config = DataConfig(**(records.reading | options if is_held_out else options))
        examples = load_examples(records, tokenization, config=config, kinds=kinds, scoring=scoring)
        examples = records.among(examples) if is_held_out else examples
        for engine in filter(None, (self, self.reference)):
            engine.definition.spec.check_tokens(examples.longest_text, examples.max_id)
        return examples

    def forward(
        self, longest: int, ladder: sizes.Ladder = sizes.SCORING, usual: int = 0
    ) -> ShardedForward:
        """Return the forward pass for texts of up to `longest` tokens."""
        return self.planner.scoring_pass(longest, ladder, usual)

    @property
    def weights(self) -> Weights:
        """The arrays on the devices, which are read when they are first needed."""
        if self._live:
            return self._live.weights
        if self._weights is None:
            model = self.definition
            self._weights = model.place(model.param_specs, self.trained.readers, self.mesh)
        return self._weights

    def unload(self) -> None:
        """Free the devices for another model. The weights are read again when they are needed."""
        self._weights = None
        if self.reference:
            self.reference.unload()

    def runner(self, examples: ExampleSet) -> Runner:
        """Return the function that computes the results of these examples' read-outs."""
        longest = examples.longest_text
        if not examples.has_question_branches:
            return self._runner(longest, sizes.short_example(examples.tree_sizes))
        trees = examples.prompt_tree_sizes
        row = sizes.whole_tree(int(trees.max()), longest)
        return self._runner(row, sizes.short_example(trees), sizes.JUDGING)

    def _runner(self, longest: int, usual: int, ladder: sizes.Ladder = sizes.SCORING) -> Runner:
        self.make_room(longest)
        own = functools.partial(run_apart, self.forward(longest, ladder, usual), self.weights)
        if self.reference is None:
            return own
        theirs = self.reference._runner(longest, usual)
        return functools.partial(log_ratios, self.score_spec.beta, own, theirs)

    def run(
        self, examples: ExampleSet, readouts: Callable[[Example], Readouts]
    ) -> Iterator[tuple[Example, Result]]:
        """Yield each example with the results of its read-outs, in the source's order."""
        runner, places = self.runner(examples), np.argsort(prefix_order(examples))
        for start in range(0, len(examples), WINDOW):
            order = np.argsort(places[start : start + WINDOW])
            window = [examples[start + i] for i in order]
            done = list(zip(window, runner(map(readouts, window)), strict=True))
            yield from (done[i] for i in np.argsort(order))

    def lines(
        self, *, ids: bool = False, reduce: Reduce | None = None, turns: bool = False
    ) -> Lines:
        self.require_scores(of_questions=True)
        lines = Lines(self.score_spec, self.reduce_for(reduce), ids, turns)
        if turns and self.tokenization_for(reduce).mode.purpose != "score_text":
            raise UserError(
                "--turns needs a head that is read at the end of a chat, so it takes no language "
                "model, no process model of steps, and no --reduce that splits a reply."
            )
        return lines

    def tally(self, unit: str = "records") -> WarningCounter:
        return WarningCounter(self.reading_limit, unit)

    def score(
        self, examples: ExampleSet, lines: Lines, tally: WarningCounter | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield a line for each record, in order, as soon as it is ready. Then log the warnings."""
        tally = tally or self.tally()
        scored = self.run(examples, lines.readouts)
        for number, group in itertools.groupby(scored, lambda pair: pair[0].record):
            line = lines.of_record(record := list(group), examples.layout_of(number))
            tally.add(metadata_of(example for example, _ in record) | line)
            yield line
        tally.warn()

    def score_records(
        self,
        records: Any,
        *,
        ids: bool = False,
        reduce: Reduce | None = None,
        turns: bool = False,
        tally: WarningCounter | None = None,
        **options: Any,
    ) -> Iterator[dict[str, Any]]:
        """Read and score `records`. A string in a list of records is a `text`."""
        lines = self.lines(ids=ids, reduce=reduce, turns=turns)
        is_named = isinstance(records, str | Path | Mapping) or is_dataset(records)
        if not (is_named or is_frame(records)) and isinstance(records, Iterable):
            records = [{"text": r} if isinstance(r, str) else r for r in records]
            if not records:
                return iter(())
        options["turns"] = lines.spans
        return self.score(self.read(records, scoring=True, reduce=reduce, **options), lines, tally)

    def score_texts(
        self,
        texts: Iterable[tuple[str, Form]],
        reduce: Reduce | None,
        tally: WarningCounter,
        rescore: Callable[[list[Readouts], Runner], list[Result]] | None = None,
    ) -> list[dict[str, Any]]:
        """Return a line for each text, which comes with its place for messages and has no record.

        `rescore` may know some of their tokens already. It is given the usual way to fall back on.
        """
        lines = self.lines(reduce=reduce)
        examples = to_score(self.tokenization_for(reduce), texts)
        sequences = [example.texts[0].ids for example in examples]
        longest = max(map(len, sequences))
        for engine in filter(None, (self, self.reference)):
            engine.definition.spec.check_tokens(longest, max(int(ids.max()) for ids in sequences))

        def anew(items: Iterable[Readouts]) -> Iterator[Result]:
            order, in_order = zip(
                *sorted(enumerate(items), key=lambda pair: sequences[pair[0]].tobytes()),
                strict=True,
            )
            usual = sizes.short_example(np.array(list(map(len, sequences))))
            results = list(self._runner(longest, usual)(in_order))
            return (results[place] for place in np.argsort(order))

        items = list(map(lines.readouts, examples))
        results = rescore(items, anew) if rescore else anew(items)
        found = [lines.of_record([pair], TEXT) for pair in zip(examples, results, strict=True)]
        for example, line in zip(examples, found, strict=True):
            tally.add(metadata_of([example]) | line)
        tally.warn()
        return found


def _refuse_loading_options(options: ScoreOptions) -> None:
    for name in (*DeviceOptions.among(options), "base", "quantize", "attention"):
        if getattr(options, name) != getattr(ScoreOptions, name):
            raise UserError(f"A `Model` is loaded already, so a Scorer of it takes no {name}.")


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
