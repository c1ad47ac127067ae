"""Train a judge on labelled questions or criteria with LoRA, and calibrate its probabilities."""

from jaxrm import Config, DataConfig, ModelConfig, ObjectiveConfig, OptimConfig, TrainConfig


def get_config() -> Config:
    return Config(
        model=ModelConfig(name="Qwen/Qwen3-4B-Instruct-2507", tune="lora"),
        data=DataConfig(
            train="data/judged.jsonl", valid_fraction=0.1, max_length=8192, as_chat=True
        ),
        objective=ObjectiveConfig(name="judge"),
        train=TrainConfig(batch_size=16, epochs=2),
        optim=OptimConfig(lr=2e-4, schedule="cosine", warmup=0.05, weight_decay=0.0, clip=1.0),
        output="runs/judge",
    )
