"""The order of an epoch, and the sort by common prefixes beneath it."""

import itertools
import os
import random

import numpy as np
import pytest

from jaxrm.data.example_set import Part
from jaxrm.data.order import Order, prefix_order
from jaxrm.data.prefixes import sort_sequences, tree_size


def common(a, b):
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071


def random_sequences(rng):
    """Nested, duplicate and empty ones, some with common prefixes longer than a sorting round."""
    sequences = [[]]
    for _ in range(rng.randrange(1, 40)):
        parent = rng.choice(sequences)
        tail = rng.choices([0, 1, 255, 256, 70_000], k=rng.choice([0, 1, 3, 300]))
        sequences.append(parent[: rng.choice([len(parent), rng.randint(0, len(parent))])] + tail)
    return [*sequences, [0]]


@pytest.mark.parametrize("seed", range(30))
def test_sorting_equals_that_of_python(seed):
    sequences = random_sequences(random.Random(seed))
    lengths = np.array([len(sequence) for sequence in sequences])
    tokens = np.array([token for sequence in sequences for token in sequence], np.int32)
    order, shared = sort_sequences(tokens, np.cumsum(lengths) - lengths, lengths)
    expected = sorted(sequences)
    assert [sequences[i] for i in order] == expected
    assert shared.tolist() == [0, *itertools.starmap(common, itertools.pairwise(expected))]
    nodes = {tuple(sequence[: i + 1]) for sequence in sequences for i in range(len(sequence))}
    assert tree_size([np.array(sequence, np.int32) for sequence in sequences]) == len(nodes)


def solutions(data, questions, each, system=""):
    """Example i answers question i % questions, so a question's solutions stand far apart."""
    records = [
        {
            "prompt": f"{system}{chr(0x100 + i)}{' the question' * 8}\n",
            "response": str(j),
            "label": 1,
        }
        for j in range(each)
        for i in range(questions)
    ]
    return data.load(records)


def order_of(examples, **options):
    defaults = {"batch_size": 8, "seed": 0, "share_prefixes": True, "max_group": 4}
    return Order(examples, **defaults | options)


def epoch(order, number):
    steps = range(number * order.steps_per_epoch, (number + 1) * order.steps_per_epoch)
    return [index for step in steps for index in order.indices(step).tolist()]


def runs(indices, questions):
    return [list(run) for _, run in itertools.groupby(indices, lambda index: index % questions)]


@pytest.mark.parametrize("share_prefixes", [True, False])
@pytest.mark.parametrize("count", [1, 2, 9, 16, 17])
def test_every_epoch_has_each_example_once(data, share_prefixes, count):
    order = order_of(solutions(data, count, 1), share_prefixes=share_prefixes)
    assert order.steps_per_epoch == -(-count // 8)
    assert sorted(epoch(order, 0)) == sorted(epoch(order, 10**9)) == list(range(count))


def test_a_step_depends_only_on_the_seed_and_its_number(data):
    examples = solutions(data, 20, 3)
    walked = order_of(examples)
    steps = [walked.indices(step).tolist() for step in range(40)]
    for step in (39, 0, 17):
        assert order_of(examples).indices(step).tolist() == steps[step]
        assert walked.indices(step).tolist() == steps[step]
    assert epoch(walked, 0) != epoch(walked, 1) != epoch(order_of(examples, seed=1), 1)


@pytest.mark.parametrize("system", ["", " one two three" * 100])
def test_solutions_of_a_question_stay_together(data, system):
    examples = solutions(data, 30, 3, system)
    assert {len(run) for run in runs(epoch(order_of(examples), 0), 30)} == {3}
    assert {len(run) for run in runs(prefix_order(examples), 30)} == {3}
    assert len(runs(epoch(order_of(examples, share_prefixes=False), 0), 30)) > 80


def test_groups_are_capped_and_drawn_anew_each_epoch(data):
    order = order_of(solutions(data, 10, 12), batch_size=4)
    batches = [frozenset(order.indices(step)) for step in range(60)]
    assert all(len({index % 10 for index in batch}) == 1 for batch in batches)
    assert len(runs(epoch(order, 0), 10)) > 20
    assert len(set(batches)) > 55


def test_a_system_prompt_that_most_records_have_forms_no_group(data):
    texts = [" one two" * 50 * (i < 120) + chr(0x100 + i) for i in range(200)]
    indices = epoch(order_of(data.load([{"text": text} for text in texts]), max_group=60), 0)
    assert len(list(itertools.groupby(index < 120 for index in indices))) > 70


def test_part_of_a_store_is_sorted_like_those_examples_alone(data):
    rng = random.Random(0)
    examples = data.load([{"text": "".join(rng.choices("ab", k=6))} for _ in range(60)])
    chosen = np.array(sorted(rng.sample(range(60), 25)))
    order, shared = Part(examples.parts[0].store, chosen).sorted()
    ids = [examples[index].texts[0].ids.tolist() for index in chosen[order]]
    assert ids == sorted(ids)
    assert shared.tolist() == [0, *itertools.starmap(common, itertools.pairwise(ids))]
