"""On a GPU, a short request computes a short row, however long a text may be.

The cards are only described. Their shapes are packed and sent, to a program that gives zeros.
"""

import jax.numpy as jnp
import pytest

import jaxrm
from jaxrm.models.forward import ShardedForward
from jaxrm.models.network import Outputs
from jaxrm.nn.stack import Execution
from jaxrm.parallel.cards import CARDS
from jaxrm.parallel.runtime import Hardware
from jaxrm.rewards import Reward
from tests.inference.servers import engine_of, post, serving

PROMPT, RESPONSE = "p" * 99, "r" * 50


@pytest.fixture(params=[("h100", "mosaic"), ("a100", "pallas"), ("a100", "cudnn")], ids=str)
def computed(request, monkeypatch):
    """The shape of each micro-batch that has been launched."""
    card, attention, shapes = CARDS[request.param[0]], request.param[1], []
    hardware = Hardware("gpu", card.memory, card.capability)

    def launch(self, weights, rows, launch=ShardedForward.launch):
        shapes.append(rows.ids.shape)
        return launch(self, weights, rows)

    def zeros(self, weights, batch):
        return Outputs(jnp.zeros((*batch.reads.nodes.shape, 1)))

    monkeypatch.setattr(Hardware, "of", lambda mesh: hardware)
    monkeypatch.setattr(
        "jaxrm.planning.planner.checked_backends", lambda *_: Execution(jnp.bfloat16, attention)
    )
    monkeypatch.setattr(ShardedForward, "_on_device", zeros)
    monkeypatch.setattr(ShardedForward, "launch", launch)
    return shapes


@pytest.mark.parametrize("max_length", [512, 4096, 131_072])
def test_the_server_computes_256_slots_for_150_tokens(computed, max_length, stranger):
    with serving(engine_of(stranger, max_length=max_length), row_tokens=3072) as client:
        warmed_up = set(computed)
        computed.clear()
        post(client, "/score", {"prompt": PROMPT, "response": RESPONSE})
        post(client, "/score", {"text": "a" * 400})
        assert computed == [(1, 256), (1, 512)]
        post(client, "/score", {"text": "a" * min(max_length - 1, 20_000)})
        assert warmed_up.issuperset(computed)


def test_a_scorer_and_a_reward_function_do_so_too(computed, stranger):
    options = {"cpu_devices": 1, "max_length": 131_072}
    scorer, reward = jaxrm.Scorer(stranger, **options), Reward(stranger, **options)
    scorer.score(["a" * 20_000])
    computed.clear()
    scorer.score([{"prompt": PROMPT, "response": RESPONSE}])
    reward([PROMPT] * 3, [RESPONSE, RESPONSE.upper(), "s" * 50])
    assert computed == [(1, 256), (1, 256)]
