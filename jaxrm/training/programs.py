"""Find the programs that a run will use, so that they compile while its weights load.

Packing is a pure function of the data, so a short run is packed in advance and compiles only what
it uses. A long one compiles every shape.
"""

import itertools
from collections.abc import Iterable, Iterator

import jax

from jaxrm.checkpoints.checkpoint import lower_checksums
from jaxrm.forest.readouts import Readouts
from jaxrm.models.forward import ShardedForward
from jaxrm.objectives.evaluation import measured_items
from jaxrm.training.job import TrainingJob
from jaxrm.training.lowering import Program, lower_each, with_gradients, without_gradients
from jaxrm.training.reference import needed_items

SURVEYED_EXAMPLES = 4096
"""At most so many examples of a run's steps, and of each other set, are packed in advance."""
SURVEYED_STEPS = 128


def lowered_programs(job: TrainingJob, first_step: int) -> Iterator[jax.stages.Lowered]:
    """Yield the programs of a run that starts at `first_step`, the slowest to compile first."""
    steps = range(first_step, job.steps)
    programs = [_step_programs(job, steps)]
    programs += [_forward_programs(job.forward, own) for own in _forward_items(job, steps)]
    yield from lower_each(itertools.chain(*programs))
    if steps:
        yield from (lower() for lower in job.stepper.update_lowerings())
        groups = {
            "weights": job.definition.trainable,
            "optimizer": job.stepper.optimizer.param_specs,
        }
        yield lower_checksums(groups, job.mesh)


def _step_programs(job: TrainingJob, steps: range) -> Iterator[Program]:
    count = min(-(-SURVEYED_EXAMPLES // job.config.train.batch_size), SURVEYED_STEPS)
    forward, surveyed = job.forward, steps[:count]
    is_long = surveyed != steps
    may_straddle = is_long and _may_split_examples(job)
    for step in surveyed:
        packing = forward.pack(job.items(step))
        straddled = packing.needing_scores()
        if is_long:
            packing = packing.with_empty(forward.shapes)
        yield from with_gradients(job.stepper, packing)
        if is_long and (straddled or (may_straddle and packing.compares_reads)):
            yield from without_gradients(forward, packing)
        else:
            yield from without_gradients(forward, packing, straddled)


def _may_split_examples(job: TrainingJob) -> bool:
    """Return whether the texts of some training example might not fit one row together."""
    train = job.splits.train
    apart = train.most("texts") * train.longest_text
    return (train.tree_sizes.max() if job.forward.share else apart) > job.forward.shapes[0].length


def _forward_items(job: TrainingJob, steps: range) -> Iterator[Iterable[Readouts]]:
    """Yield what each call of `forward.run` will get."""
    if job.objective.reference is not None and not steps.start:
        yield needed_items(job)
    if steps:
        yield from (measured_items(job.objective, own) for own in job.splits.valid.values())
        yield job.predicted_items()
    if job.splits.test:
        yield measured_items(job.objective, job.splits.test)


def _forward_programs(forward: ShardedForward, items: Iterable[Readouts]) -> Iterator[Program]:
    surveyed = list(itertools.islice(items, SURVEYED_EXAMPLES + 1))
    unseen = forward.shapes if len(surveyed) > SURVEYED_EXAMPLES else ()
    for packing in forward.packings(surveyed):
        yield from without_gradients(forward, packing.with_empty(unseen))
