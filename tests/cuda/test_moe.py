"""Experts, through the compiler of the H100."""

from jaxrm.parallel.cards import CARDS
from tests.nn import expert_cost


def test_the_compiler_counts_the_chosen_experts():
    (card,) = CARDS["h100"].devices(1)
    assert 1 <= expert_cost.share_of_chosen(card, expert_cost.of_products) < 1.35
