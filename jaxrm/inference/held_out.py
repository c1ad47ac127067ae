"""The records that a run validated or tested on, found again from its config."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxrm import user_code
from jaxrm.checkpoints.checkpoint import saved_steps
from jaxrm.checkpoints.opening import find_checkpoint, saved_objective
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.config.inputs import Inherited, at_models_ending
from jaxrm.config.run import IN_MEMORY, Config
from jaxrm.data import sources
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.prepare import READING_FIELDS, Found, load_splits, validation_sources
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.errors import UserError
from jaxrm.json_files import read_versioned
from jaxrm.objectives.stored import stored_objective
from jaxrm.storage import files
from jaxrm.storage.paths import locate


@dataclasses.dataclass(frozen=True)
class HeldOut(Found):
    """One of a run's sets. Its sources are read with the settings of whichever model is judged."""

    reading: dict[str, Any]
    """The fields of `DataConfig` that say how the run read a record."""
    places: list[tuple[str, int]] | None = None
    """If the set was split off from the training data, the source and record of each example."""

    def among(self, examples: ExampleSet) -> ExampleSet:
        """Return the set's own examples, of all that its sources hold."""
        if self.places is None:
            return examples
        held = set(self.places)
        if not (kept := np.array([place in held for place in examples.places()])).any():
            raise UserError("Every held-out record was dropped. Raise --max-length.")
        own = examples.only(kept)
        own.dropped, own.skipped = {"held out": max(len(self.places) - len(own), 0)}, []
        return own


def run_of(model: str | Path) -> RunFolder | None:
    """Return the run that `model` is, or whose own export or checkpoint it is."""
    own = RunFolder(locate(model))
    above, further = RunFolder(own.path.parent), RunFolder(own.path.parent.parent)
    runs = (own, above) if own.path == above.export else (own,)
    runs = (further,) if above.path == further.checkpoints else runs
    return next((r for r in runs if files.is_file(r.config) and files.is_file(r.metrics)), None)


def config_of(run: RunFolder) -> Config:
    return Config.from_json(read_versioned(run.config))


def share_training_data(first: str | Path, second: str | Path) -> bool:
    """Return whether two models belong to runs that name the same training data."""
    runs = [run for run in map(run_of, (first, second)) if run]
    return len(runs) == 2 and config_of(runs[0]).data.train == config_of(runs[1]).data.train


def held_out(
    model: str | Path,
    tokenization: Tokenization,
    split: str = "",
    given: Config | None = None,
    train: Any = None,
    layout: Any = "",
) -> HeldOut:
    """Return a run's set of this name. By default it is the first validation set, or else `test`.

    `tokenization` is the one that the model trained with. If the run's own config does not lead to
    its records, another may be `given`, or `train` may be the records that the run split. If it
    read them with a user's layout, that must be `given` again, or be `layout`.
    """
    if (run := run_of(model)) is None:
        raise UserError(f"{model} belongs to no run, so it has no held-out records. Name a file.")
    config = config_of(run)
    named = {name: getattr((given or config).data, name) for name in ("train", "valid", "test")}
    if user_code.is_missing(config.data.layout):
        named["layout"] = layout or (given and given.data.layout)
        if not named["layout"]:
            raise UserError(
                f"The run's records have the layout {user_code.plain_name(config.data.layout)}"
                ", and jaxrm runs no code that a run names. Name it again, in a --config or, for "
                "`eval`, with --layout."
            )
    data = dataclasses.replace(config.data, **named)
    if train is not None:
        if not (data.holds_out and split == "valid"):
            raise UserError(f"The run did not split {split!r} off its training data. Name no file.")
        data = dataclasses.replace(data, train=str(train) if isinstance(train, Path) else train)
    reading = {name: getattr(data, name) for name in READING_FIELDS if name != "join_blocks"}
    has_valid = data.holds_out or not _is_unset(data.valid)
    if split == "test" or not (split or has_valid):
        if _is_unset(data.test):
            raise UserError(f"The run has no {split or 'validation or test'} data. Name a file.")
        return HeldOut(sources.find(_at_hand(data.test), "test"), reading)
    if data.holds_out and split in ("", "valid"):
        return _split_off(run, dataclasses.replace(config, data=data), tokenization, reading)
    sets = {} if _is_unset(data.valid) else validation_sources(_at_hand(data.valid))
    if not (sets and split in ("", "valid", *sets)):
        names = ["valid"] if data.holds_out else [*sets]
        names += [] if _is_unset(data.test) else ["test"]
        raise UserError(f"The run has no set {split!r}. It has {', '.join(names) or 'none'}.")
    return HeldOut(sets.get(split) or next(iter(sets.values())), reading)


def _at_hand(records: Any) -> Any:
    if isinstance(records, str) and records == IN_MEMORY:
        raise UserError("The run's records came from Python, so name its config with --config.")
    return records


def _is_unset(records: Any) -> bool:
    return records is None or (isinstance(records, str) and not records)


def _split_off(
    run: RunFolder, config: Config, tokenization: Tokenization, reading: dict[str, Any]
) -> HeldOut:
    """Find the records that the run's checkpoint lists, or repeat the split of one that has none.

    Either way, the training data must be what it was.
    """
    if config.data.join_blocks:
        raise UserError("The run held out joined blocks, which are no records. Name a file.")
    data = dataclasses.replace(config.data, test="")
    found = [item.source for item in sources.find(_at_hand(data.train), "train")]
    saved = find_checkpoint(run.path).progress if saved_steps(run.checkpoints) else None
    score_spec = ScoreSpec.from_json(saved.score if saved and saved.score else {})
    objective = stored_objective(saved_objective(config, saved))
    if not objective.kinds:
        raise UserError(
            f"{run.path} has no checkpoint that lists its held-out records. Name a file."
        )
    objective = at_models_ending(objective, config.model, Inherited(score_spec=score_spec))
    held = saved.held_out if saved else {}
    tokenization, seed = tokenization.but(objective.mode), config.train.seed
    with _without_warnings():  # They are given when the records are read to be scored.
        splits = load_splits(data, tokenization, kinds=objective.kinds, seed=seed, held=held)
    is_listed = held.keys() == splits.held.keys()
    if saved and not is_listed and saved.fingerprints["data.train"] != splits.train.fingerprint:
        raise UserError(
            f"{splits.train.summaries[0].source} does not give the examples that the run "
            "trained on, so which records it held out is unknown. Name a file of others."
        )
    items = {source.name: sources.Item(source) for source in found}  # Without their weights.
    return HeldOut([*items.values()], reading, splits.valid["valid"].places())


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    logger = logging.getLogger("jaxrm.data")
    before = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(before)
