"""Train a PyTorch policy by PPO, with a `jaxrm.Critic` as its value model.

python examples/ppo.py

The prompt is a digit, and the policy should count on from it. The reward comes only at the end, and
is the share of digits that follow the one before. Guessing earns 0.1.
"""

import tempfile

import numpy as np
import tokenizers
import torch
import transformers

import jaxrm

DIGITS, LENGTH, ROLLOUTS = 10, 4, 64
LAMBDA, CLIP, EPOCHS = 0.5, 0.2, 2


def new_policy(folder: str) -> torch.nn.Module:
    """Create a tiny causal LM and save it, so that the critic can start from the same files."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=DIGITS, num_hidden_layers=1, **sizes)
    policy = transformers.LlamaForCausalLM(config)
    policy.save_pretrained(folder)
    digits = tokenizers.Tokenizer(tokenizers.models.BPE({str(n): n for n in range(DIGITS)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=digits).save_pretrained(folder)
    return policy


@torch.no_grad()
def sample(policy: torch.nn.Module) -> torch.Tensor:
    ids = torch.randint(DIGITS, (ROLLOUTS, 1))
    for _ in range(LENGTH):
        ids = torch.cat([ids, policy(ids).logits[:, -1].softmax(-1).multinomial(1)], dim=1)
    return ids


def log_probabilities(policy: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return policy(ids[:, :-1]).logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]


def advantages_of(rewards: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return the advantages by generalized advantage estimation, with no discount."""
    advantages = torch.cat([values[:, 1:], rewards[:, None]], dim=1) - values
    for token in reversed(range(LENGTH - 1)):
        advantages[:, token] += LAMBDA * advantages[:, token + 1]
    return advantages


def train(folder: str, iterations: int = 60) -> list[float]:
    torch.manual_seed(0)
    policy = new_policy(folder)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=3e-3)
    critic = jaxrm.Critic(folder, lr=3e-3, mesh="dp=1", cpu_devices=1)
    history = []
    for iteration in range(iterations):
        ids = sample(policy)
        rewards = (ids[:, 1:] == (ids[:, :-1] + 1) % DIGITS).float().mean(1)
        rollouts = [{"prompt_ids": row[:1], "response_ids": row[1:]} for row in ids]
        values = torch.tensor(np.array(critic.values(rollouts)))
        advantages = advantages_of(rewards, values)
        for rollout, old, advantage in zip(rollouts, values, advantages, strict=True):
            rollout |= {"old_values": old, "returns": old + advantage}

        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        before = log_probabilities(policy, ids).detach()
        for _ in range(EPOCHS):
            metrics = critic.update(rollouts)
            ratio = (log_probabilities(policy, ids) - before).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            optimizer.zero_grad()
            (-gain.mean()).backward()
            optimizer.step()
        history.append(rewards.mean().item())
        if iteration % 10 == 0 or iteration == iterations - 1:
            print(f"{iteration:3}: reward {history[-1]:.2f}, value loss {metrics['loss']:.4f}")
    return history


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        train(scratch)
