"""Choose how many tokens a device computes at once, and in rows of which lengths."""

from typing import NamedTuple

import numpy as np

from jaxrm.forest.rows import ROW_MULTIPLE, BatchShape, round_up
from jaxrm.hf.definition import ModelDefinition
from jaxrm.nn.attention import cudnn
from jaxrm.nn.attention.portable import CPU_BLOCK
from jaxrm.nn.stack import Execution
from jaxrm.parallel.runtime import Hardware

STEP_FRACTIONS = (1, 3 / 4, 5 / 8, 3 / 8)
"""Micro-batch sizes, as shares of the largest. Two or three end any step within 1/8 of full."""
ACCELERATOR_FRACTIONS = (1, 5 / 8, 1 / 4)
"""Fewer sizes, for where each takes seconds to compile. They pad as little, in more batches."""
CPU_TOKENS = 1536
ACCELERATOR_TOKENS = 16384
"""Larger micro-batches than these are no faster."""
SHORTEST_FUSED_ROW = 1024
"""Shorter rows lose more to poor packing than they save in attention."""


class Ladder(NamedTuple):
    """The sizes of micro-batch for requests, which may be anything from one short text up."""

    fractions: tuple[float, ...]
    """The sizes, as shares of the largest micro-batch."""
    short_rows: tuple[int, ...]
    """The lengths of single rows that an accelerator also gets, however long a text may be."""
    fits_rows: bool = False
    """Whether a CPU's longest row fits the data closely. It compiles faster than it pads."""


SCORING = Ladder((1, 1 / 2, 1 / 4, 1 / 16), (1024, 256))
"""Each shape is compiled when it is first needed, so there are few."""
SERVING = Ladder((1, 5 / 8, 3 / 8, 1 / 4, 1 / 8, 1 / 32), (4096, 2048, 1024, 512, 256))
"""Below 256 tokens, a pass on a GPU takes about as long as reading the weights."""
JUDGING = SCORING._replace(fits_rows=True)
"""A row may hold just one prompt's tree, so a row that is rounded up far is padded far."""
SERVING_A_JUDGE = SERVING._replace(
    fractions=tuple(n / 96 for n in (96, 78, 64, 54, 42, 32, 24, 12, 6, 3, 1))
)
"""This is for a CPU, where one request's tree may fill a row, and padding costs as a token does."""


class LengthStats(NamedTuple):
    """The lengths of the data, in tokens, from which batch shapes are chosen."""

    longest_text: int
    usual_example: int
    """The size that nearly all examples stay within."""
    step: int
    """The tokens of a usual step, over all devices."""
    short_example: int = 0
    """The usual size of the examples that fit cuDNN's rows, or 0 if the others have most tokens."""
    steps: float = 0
    """How many steps are sure to follow, and to repay a longer compile."""
    prompt_tree: int = 0
    """For a judge, the usual size of a prompt with all its responses and their questions."""


def most_tokens(model: ModelDefinition, hardware: Hardware) -> int:
    """Return the largest useful micro-batch. An extension compares each token with all inputs."""
    return CPU_TOKENS if hardware.platform == "cpu" or model.extension else ACCELERATOR_TOKENS


def step_fractions(hardware: Hardware) -> tuple[float, ...]:
    """Return the sizes of a training step's micro-batches, before they are fitted to the data."""
    return STEP_FRACTIONS if hardware.platform == "cpu" else ACCELERATOR_FRACTIONS


def short_example(sizes: np.ndarray) -> int:
    """Return `LengthStats.short_example`, from the sizes of all the examples."""
    short = sizes[sizes <= cudnn.MAX_ROW_LENGTH]
    if 2 * short.sum() <= sizes.sum():
        return 0
    return int(np.quantile(short, 0.99, method="higher"))


def shapes_for(
    execution: Execution,
    tokens: int,
    stats: LengthStats,
    fractions: tuple[float, ...],
    usual_tokens: int | None = None,
) -> list[BatchShape]:
    """Return shapes of up to about `tokens` slots. The first is the usual one.

    cuDNN pays for every pair of slots in a row, so its rows are as short as most examples allow,
    and the few texts that are far longer get one more shape.
    The others are then kept to `usual_tokens`, if a long text has made `tokens` larger than that.
    """
    longest = stats.longest_text
    mostly_long = longest > cudnn.MAX_ROW_LENGTH and not stats.short_example
    if execution.attention != "cudnn" or mostly_long:
        # One row a device packs best, and costs nothing where attention skips blocks.
        lengths = {round_up(tokens * part, ROW_MULTIPLE) for part in fractions}
        return [BatchShape(1, length) for length in sorted(lengths, reverse=True)]
    usual = stats.short_example or stats.usual_example
    row = min(max(usual, SHORTEST_FUSED_ROW), cudnn.MAX_ROW_LENGTH, tokens)
    if longest <= min(2 * row, cudnn.MAX_ROW_LENGTH):
        row = round_up(max(row, longest), cudnn.TILE)
        return _short_rows(tokens, row, fractions)
    row, long_row = (round_up(length, cudnn.TILE) for length in (row, longest))
    found = _short_rows(min(tokens, usual_tokens or tokens), row, fractions)
    if longest > cudnn.MAX_ROW_LENGTH:
        return [*found, BatchShape(1, tokens)]
    return [*found, BatchShape(max(tokens // long_row, 1), long_row)]


def with_short_rows(shapes: list[BatchShape], ladder: Ladder) -> list[BatchShape]:
    """Add the ladder's single rows that are shorter than the usual row, and are not there yet."""
    rows = (BatchShape(1, length) for length in ladder.short_rows if length < shapes[0].length)
    return list(dict.fromkeys([*shapes, *rows]))


def _short_rows(tokens: int, length: int, fractions: tuple[float, ...]) -> list[BatchShape]:
    """Return shapes with rows of one length, for attention that pays for each pair of slots."""
    counts = {max(round(tokens // length * part), 1) for part in fractions}
    return [BatchShape(rows, length) for rows in sorted(counts, reverse=True)]


def whole_tree(tree: int, longest_text: int) -> int:
    """Return the length of a row in which a judge computes a prompt's tree, or most of it, once."""
    return max(longest_text, min(tree, longest_text + ACCELERATOR_TOKENS))


def fitted_row(length: int) -> int:
    """Round up by at most a sixteenth, and to whole blocks of a CPU's attention."""
    return round_up(length, max((1 << (length - 1).bit_length()) // 32, CPU_BLOCK))


def row_class(length: int) -> int:
    """Round up to a power of two, or to three quarters of one: 1,024, 1,536, 2,048 and so on."""
    power = 1 << (length - 1).bit_length()
    return power * 3 // 4 if length <= power * 3 // 4 else power
