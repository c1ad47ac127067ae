"""Fine-tune all weights of an instruct model by DPO, on the same pairs that `rm_llama` reads."""

from jaxrm import Config, DataConfig, ModelConfig, ObjectiveConfig, OptimConfig, TrainConfig


def get_config() -> Config:
    return Config(
        model=ModelConfig(name="meta-llama/Llama-3.1-8B-Instruct"),
        data=DataConfig(train="data/train.jsonl", max_length=2048),
        objective=ObjectiveConfig(name="dpo", beta=0.1),
        train=TrainConfig(batch_size=128, epochs=1),
        optim=OptimConfig(lr=5e-7, schedule="linear", warmup=0.1),
        output="runs/dpo_llama",
    )
