"""Train a pairwise reward model on a base LM, from whole `chosen` and `rejected` texts."""

from jaxrm import Config, DataConfig, ModelConfig, ObjectiveConfig, OptimConfig, TrainConfig


def get_config() -> Config:
    return Config(
        model=ModelConfig(name="EleutherAI/gpt-neo-2.7B"),
        data=DataConfig(
            train="data/train.jsonl",
            valid_fraction=0.1,
            max_length=1024,
            prefix="<|startoftext|>",
            terminator="<|endoftext|>",
        ),
        objective=ObjectiveConfig(name="bradley_terry"),
        train=TrainConfig(batch_size=8, epochs=4),
        optim=OptimConfig(
            lr=5e-6, schedule="constant_with_warmup", warmup=100, weight_decay=0.01, clip=1.0
        ),
        output="runs/rm_gpt_neo",
    )
