"""Train a process reward model, which says after each step whether a solution is still right."""

from jaxrm import Config, DataConfig, ModelConfig, ObjectiveConfig, OptimConfig, TrainConfig


def get_config() -> Config:
    return Config(
        model=ModelConfig(name="Qwen/Qwen2.5-Math-7B-Instruct", head_bias=True),
        data=DataConfig(
            train="data/train.jsonl",
            valid_fraction=0.05,
            max_length=2048,
            terminator="none",
            step_separator="\n",
        ),
        objective=ObjectiveConfig(name="process"),
        train=TrainConfig(batch_size=64, epochs=1),
        optim=OptimConfig(lr=1e-5, schedule="cosine", warmup=0.03, weight_decay=0.0, clip=1.0),
        output="runs/prm_qwen",
    )
