"""Train a Bradley-Terry reward model on an instruct model, from `chosen` and `rejected` pairs."""

from jaxrm import Config, DataConfig, ModelConfig, ObjectiveConfig, OptimConfig, TrainConfig


def get_config() -> Config:
    return Config(
        model=ModelConfig(name="meta-llama/Llama-3.1-8B-Instruct"),
        data=DataConfig(train="data/train.jsonl", max_length=2048),
        objective=ObjectiveConfig(name="bradley_terry"),
        train=TrainConfig(batch_size=128, epochs=1),
        optim=OptimConfig(lr=3e-6, schedule="linear", weight_decay=0.0, clip=1.0),
        output="runs/rm_llama",
    )
