"""Gather a step's texts into trees, each of which fits in a row."""

import dataclasses
from collections.abc import Sequence

from jaxrm.forest.readouts import Readouts, SideInput
from jaxrm.forest.trees import TrieSize

MIN_SHARED = 16
"""Examples with fewer tokens in common stay in separate trees, which pack and attend better."""


@dataclasses.dataclass(slots=True)
class Tree:
    trie: TrieSize
    side_input: SideInput | None
    members: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """Its texts, as (example in the step, text in the example)."""
    load: int = 0

    @property
    def size(self) -> int:
        """The slots that it takes: a row has as many for each sort of read-out as for nodes."""
        return max(self.trie.nodes, self.load, self.side_input.room if self.side_input else 0)


def grow_trees(
    items: Sequence[Readouts], limit: int, share: bool, long_limit: int = 0
) -> list[Tree]:
    """Trees of at most `limit` slots. One that would be larger is split, repeating its trunk.

    An example with a text that exceeds `limit` by itself may take `long_limit` slots. Without
    `share`, an example's texts still travel together, but each is computed in full.
    """
    trees: list[Tree] = []
    keys = [[text.ids.tobytes() for text in item.example.texts] for item in items]
    previous = None
    for side_key, first, i in sorted((items[i].side_key, own[0], i) for i, own in enumerate(keys)):
        item = items[i]
        texts = item.example.texts
        is_long = long_limit > limit and any(len(text.ids) > limit for text in texts)
        most = long_limit if is_long else limit
        # In sorted order, only an example that starts as the one before it can share a tree.
        start = side_key or first[: MIN_SHARED * texts[0].ids.itemsize]
        if start != previous or not _welcomes(trees[-1], item, most):
            trees.append(Tree(TrieSize(share), item.side_input))
        tree, previous = trees[-1], start
        for t in sorted(range(len(texts)), key=keys[i].__getitem__):
            ids, load = texts[t].ids, item.load(t)
            shared = tree.trie.shared(ids) if tree.members else 0
            if tree.members and max(tree.trie.nodes + len(ids) - shared, tree.load + load) > most:
                tree, shared = Tree(TrieSize(share), item.side_input), 0
                trees.append(tree)
            tree.members.append((i, t))
            tree.trie.add(ids, shared)
            tree.load += load
    return trees


def _welcomes(tree: Tree, item: Readouts, limit: int) -> bool:
    """Whether the whole example fits in the tree, and shares enough tokens or its side input."""
    texts = item.example.texts
    shared = min(tree.trie.shared(text.ids) for text in texts)
    if shared < MIN_SHARED and not item.side_input:
        return False
    branch = TrieSize()
    for text in texts:
        branch.add(text.ids[shared:])
    load = sum(item.load(t) for t in range(len(texts)))
    return max(tree.trie.nodes + branch.nodes, tree.load + load) <= limit
