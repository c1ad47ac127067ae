"""The arrays of one micro-batch. Each has a row for every row, and a slot for every node."""

from typing import Any, NamedTuple

Array = Any
"""NumPy on the host, JAX on the devices."""


class Reads(NamedTuple):
    """Where the head is read. A row may have far fewer of these than slots: see `read_rooms`."""

    nodes: Array
    dropout_keys: Array | None


class Targets(NamedTuple):
    """Next tokens. A node where texts part has one for each branch."""

    nodes: Array
    ids: Array
    weights: Array
    used: Array
    reads: Array
    """Its text's first read. With no head, that reads the sum of its targets' log-probabilities."""


class TermRows(NamedTuple):
    """Loss terms, with the whole step's denominator already in their weights.

    A term whose members lie in several micro-batches appears in each of them. There, the other
    members' scores are constants from an earlier forward pass, so the gradients add up exactly.
    """

    members: Array
    """[shards, terms, members]: indices into the micro-batch's flattened reads; -1 if outside."""
    outside: Array
    """[shards, terms, members, outputs]: the scores of members that are outside."""
    targets: Array
    weights: Array
    counted: Array
    """True in just one of a term's appearances."""


class SideInputs(NamedTuple):
    ids: Array
    """[rows, side inputs, length], padded with -1."""
    of_node: Array
    """Which of its row's side inputs each node depends on."""


class Batch(NamedTuple):
    """A padding slot is a tree of one node, and a read-out of weight zero."""

    ids: Array
    positions: Array
    subtree_end: Array
    reads: Reads | None = None
    targets: Targets | None = None
    terms: TermRows | None = None
    side_inputs: SideInputs | None = None
    texts: Array | None = None
    """How many texts each node is in. Only this tells padding from a text of one token."""
