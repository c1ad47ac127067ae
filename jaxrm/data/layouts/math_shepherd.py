"""Math-Shepherd: `input` has a tag after each step, and `label` is that text with + or - for it."""

from jaxrm.data.draft import Draft, Label
from jaxrm.data.layouts.base import Layout, Reading, stepped
from jaxrm.data.record import BadValue, Record, text

_TAG = "\N{CYRILLIC SMALL LETTER KA}\N{CYRILLIC SMALL LETTER I}"
_SIGNS = {"+": 1.0, "-": 0.0}


def _read(record: Record, reading: Reading) -> list[Draft]:
    *pieces, rest = record.get("input", text).split(_TAG)
    if not pieces or rest.strip():
        raise record.field_error("input", f"should end with the step tag {_TAG}")

    def signs(value: object) -> list[Label]:
        labelled, at = text(value), 0
        labels: list[Label] = []
        for piece in pieces:
            sign = labelled[at + len(piece) : at + len(piece) + 1]
            if not labelled.startswith(piece, at) or sign not in _SIGNS:
                raise BadValue(f"the input with + or - for each {_TAG}", labelled[at:])
            labels.append(_SIGNS[sign])
            at += len(piece) + 1
        return labels

    labels = reading.label(record, "label", signs) or [None] * len(pieces)
    start = max(pieces[0].find("Step 1:"), 0)
    steps = [piece.strip() for piece in (pieces[0][start:], *pieces[1:])]
    return [Draft([stepped(pieces[0][:start].rstrip(), steps, labels, reading)])]


def _is_tagged(record: Record) -> bool:
    tagged = record.raw("input")
    return isinstance(tagged, str) and tagged.rstrip().endswith((f" {_TAG}", f"\n{_TAG}"))


MATH_SHEPHERD = Layout("math_shepherd", "steps", [("input",)], _read, fits=_is_tagged)
