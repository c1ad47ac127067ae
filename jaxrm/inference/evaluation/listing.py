"""This module writes `--records`: each example's place, loss, scores and start, worst first."""

import io
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxrm.data.example import Example, Ints
from jaxrm.data.reader import PASSED_THROUGH
from jaxrm.errors import UserError
from jaxrm.inference.evaluation.assessment import Assessment
from jaxrm.inference.notices import RESULT_COUNTS
from jaxrm.json_files import finite_or_null, replace_text
from jaxrm.storage import files
from jaxrm.storage.paths import absolute, has_scheme

_REQUIRED_KEYS = {"place", "record", "loss"}
_METADATA_KEYS = (*PASSED_THROUGH, *RESULT_COUNTS)
_KEYS = {*_REQUIRED_KEYS, *_METADATA_KEYS, "part", "scores", "step_scores", "text", "responses"}
_CHARACTERS_SHOWN = 200


def check_destination(path: Path) -> None:
    """Refuse a path that can't be written, or that holds anything but an unedited earlier list."""
    if not (has_scheme(path) or _can_be_written(path)):
        raise UserError(f"--records {path} should be a file in a folder that can be written to.")
    exists = files.exists if has_scheme(path) else os.path.exists
    if exists(path) and not _is_listing(path):
        raise UserError(
            f"{path} exists, and is not a list as --records writes it. Choose another name."
        )


def write_listing(assessment: Assessment, path: Path, tokenizer: Any) -> None:
    check_destination(path)
    order = np.argsort(-assessment.losses, kind="stable").tolist()
    lines = (_line(assessment, i) | _starts(assessment.examples[i], tokenizer) for i in order)
    try:
        replace_text(absolute(path), "".join(json.dumps(finite_or_null(x)) + "\n" for x in lines))
    except OSError as error:
        raise UserError(f"Can't write {path}: {error.strerror}.") from None


def _can_be_written(path: Path) -> bool:
    folder = os.path.dirname(os.path.realpath(path))
    return not os.path.isdir(path) and os.path.isdir(folder) and os.access(folder, os.W_OK)


def _is_listing(path: Path) -> bool:
    if not files.is_file(path):
        return False
    try:
        with io.BytesIO(files.read(path)) if has_scheme(path) else path.open("rb") as file:
            lines = map(json.loads, file)
            return all(
                isinstance(line, dict) and _REQUIRED_KEYS <= line.keys() <= _KEYS for line in lines
            )
    except (OSError, ValueError, RecursionError):
        return False


def _line(assessment: Assessment, index: int) -> dict[str, Any]:
    example = assessment.examples[index]
    assert example.metadata
    place, part = example.metadata["place"]
    line = {"place": place, "record": example.record + 1}
    if assessment.examples.nested:
        line["part"] = part + 1
    line |= {name: example.metadata[name] for name in _METADATA_KEYS if name in example.metadata}
    line["loss"] = float(assessment.losses[index])
    if assessment.attributes:
        line["scores"] = assessment.attributes[index].tolist()
    if assessment.scored:
        item = assessment.scored[index]
        line["scores"] = item.scores.tolist()
        if item.steps:
            line["step_scores"] = [steps.tolist() for steps in item.steps]
    return line


def _starts(example: Example, tokenizer: Any) -> dict[str, Any]:
    """Return the start of the text, and of each response, since a prompt may fill the first."""

    def start(ids: Ints) -> str:
        enough = ids[: 4 * _CHARACTERS_SHOWN].tolist()  # A character may take a token a byte.
        return tokenizer.decode(enough, skip_special_tokens=True)[:_CHARACTERS_SHOWN]

    responses = [start(text.ids[text.response_start :]) for text in example.texts]
    fields = {"text": start(example.texts[0].ids)}
    return fields if responses == [fields["text"]] else fields | {"responses": responses}
