"""Choose the few shapes that a run or a scorer compiles."""

from jaxrm.data.rows import Shape

STEP_EIGHTHS = (8, 6, 5, 3)
"""Two or three of these add up to any number of eighths from 8 on, so steps end nearly full."""

REQUEST_EIGHTHS = (8, 4, 2, 0.5)
"""For batches of unknown size, which may be a single short text."""

ROW_MULTIPLE = 64


def round_up(value: float, multiple: int) -> int:
    return int(-(-value // multiple)) * multiple


def long_rows(tokens: int, eighths: tuple[float, ...]) -> list[Shape]:
    """One row a device. It packs best, and costs nothing where attention skips blocks."""
    lengths = {round_up(tokens * part / 8, ROW_MULTIPLE) for part in eighths}
    return [Shape(1, length) for length in sorted(lengths, reverse=True)]


def short_rows(tokens: int, length: int, eighths: tuple[float, ...]) -> list[Shape]:
    """Many rows of one length, for attention that pays for every pair of slots in a row."""
    counts = {max(round(tokens // length * part / 8), 1) for part in eighths}
    return [Shape(rows, length) for rows in sorted(counts, reverse=True)]
