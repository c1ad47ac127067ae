"""Compute a reference's values once, from the model before training, and keep them with the run."""

import base64
import itertools
import logging
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
from tqdm import tqdm

from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.data.order import prefix_order
from jaxrm.forest.readouts import Readouts
from jaxrm.json_files import DamagedFile, read_versioned, write_versioned
from jaxrm.loading.model import Model
from jaxrm.models.forward import Result
from jaxrm.objectives.reference import ReferenceValues
from jaxrm.parallel import hosts
from jaxrm.training.job import TrainingJob

logger = logging.getLogger(__name__)


def fill_reference(job: TrainingJob, folder: RunFolder, model: Model, step: int) -> None:
    """Fill the reference, for a `model` after `step` steps. Every process calls this."""
    if (reference := job.objective.reference) is None:
        return
    matmul = job.config.model.matmul
    if step:
        _read(folder, reference, matmul)
    hosts.require_same({"the reference's values": len(reference.keys)}, "Is --output shared?")
    missing = reference.missing(needed_items(job))
    if (first := next(missing, None)) is None:
        return
    logger.info("Computing the reference's log-probabilities, which the run then keeps.")
    weights = model.weights
    if step:  # These take the room of the gradient, which does not exist yet.
        weights |= model.initial_weights(job.definition.trainable)

    def run(items: Iterable[Readouts]) -> Iterable[Result]:
        return tqdm(job.forward.run(weights, items), unit=" examples", leave=False, disable=None)

    reference.compute(itertools.chain([first], missing), run)
    hosts.on_primary(lambda: _write(folder, reference, matmul))


def needed_items(job: TrainingJob) -> Iterator[Readouts]:
    """Yield what the reference must score. A run within one epoch needs only some examples."""
    steps = range(min(job.steps, job.order.steps_per_epoch))
    for examples in job.sets.values():
        order = prefix_order(examples)
        if examples is job.splits.train:
            order = order[np.isin(order, np.concatenate([job.order.indices(n) for n in steps]))]
        yield from (job.objective.readouts(examples[i]) for i in order.tolist())


def _write(folder: RunFolder, reference: ReferenceValues, matmul: str) -> None:
    stored = {"keys": reference.keys.tobytes(), "values": reference.values.tobytes()}
    content = {name: base64.b64encode(data).decode() for name, data in stored.items()}
    checksum = zlib.crc32(b"".join(stored.values()))
    write_versioned(folder.reference, content | {"crc32": checksum, "matmul": matmul})


def _read(folder: RunFolder, reference: ReferenceValues, matmul: str) -> None:
    """Add the stored values, unless another `matmul` gave them: they would shift every reward."""
    try:
        content = read_versioned(folder.reference)
        keys, values = (base64.b64decode(content[name]) for name in ("keys", "values"))
        if zlib.crc32(keys + values) != content["crc32"]:
            raise ValueError("its checksum is wrong")
    except (DamagedFile, KeyError, TypeError, ValueError) as error:
        logger.warning("The reference's values in %s can't be used: %s", folder.reference, error)
    else:
        if content.get("matmul", "default") == matmul:
            reference.add(np.frombuffer(keys, "<u8"), np.frombuffer(values, "<f4"))
