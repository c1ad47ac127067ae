"""Train a verifier on agents' trajectories with LoRA, to give each assistant token a value."""

from jaxrm import Config, DataConfig, ModelConfig, ObjectiveConfig, OptimConfig, TrainConfig


def get_config() -> Config:
    return Config(
        model=ModelConfig(name="Qwen/Qwen3-8B", tune="lora", head_bias=True, head_init="zero"),
        data=DataConfig(
            train="data/runs.jsonl", valid_fraction=0.2, max_length=32768, truncate="middle"
        ),
        objective=ObjectiveConfig(name="verifier", lm_weight=0.0),
        train=TrainConfig(batch_size=16, epochs=2),
        optim=OptimConfig(lr=1e-4, schedule="cosine", warmup=0.05, weight_decay=0.0, clip=1.0),
        output="runs/agent_verifier",
    )
