"""Define the arrays of one micro-batch. Unless stated, each has the shape [rows, length]."""

from typing import Any, NamedTuple

Array = Any
"""A NumPy array on the host, or a JAX array on the devices."""


class Reads(NamedTuple):
    """These are the slots at which the head is read.

    A row may list far fewer of these than it has slots: see `read_capacities`.
    """

    nodes: Array
    dropout_keys: Array | None
    labels: Array | None = None
    """[rows, labels]: for a judge, the ids of the tokens whose logits any read needs."""
    options: Array | None = None
    """[rows, reads, options]: each read's options, as indices into `labels`, padded with 0."""


class Targets(NamedTuple):
    """These are the next tokens to predict. A node where texts fork has one for each branch."""

    nodes: Array
    ids: Array
    weights: Array
    used: Array
    reads: Array
    """The index of the text's first read. With no head, that sums its targets' log-probabilities.
    """


class TermRows(NamedTuple):
    """These are the loss terms, whose weights are already divided by the whole step's mass.

    A term's **members** are the reads that it takes. If they lie in several micro-batches, the term
    appears in each. There, the other members' scores are constants from an earlier forward pass, so
    the gradients add up exactly.
    """

    members: Array
    """[shards, terms, members]: indices into the micro-batch's flattened reads; -1 if outside."""
    outside: Array
    """[shards, terms, members, outputs]: the scores of members that are outside."""
    targets: Array
    weights: Array
    counted: Array
    """A mask that is true in just one of a term's appearances."""


class SideInputs(NamedTuple):
    """These are the ids that the tokens of a row depend on besides their ancestors."""

    ids: Array
    """[rows, side inputs, length], padded with -1."""
    of_node: Array
    """The index of the side input that each node depends on, among those of its row."""


class Batch(NamedTuple):
    """A batch is one micro-batch of packed rows.

    Slot `i` attends to slot `j` when `j <= i < subtree_end[j]`. A padding slot is a tree of one
    node, and a read-out of weight zero.
    """

    ids: Array
    positions: Array
    subtree_end: Array
    reads: Reads | None = None
    targets: Targets | None = None
    terms: TermRows | None = None
    side_inputs: SideInputs | None = None
    texts: Array | None = None
    """How many texts each node is in. Only this tells padding from a text of one token."""
