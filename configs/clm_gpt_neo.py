"""Fine-tune a causal LM on blocks of concatenated text.

For tensor parallelism, pass `--mesh fsdp=-1,tp=4`.
"""

from jaxrm import Config, DataConfig, ModelConfig, ObjectiveConfig, OptimConfig, TrainConfig


def get_config() -> Config:
    return Config(
        model=ModelConfig(name="EleutherAI/gpt-neo-2.7B"),
        data=DataConfig(
            train="data/train.csv",
            valid="data/validation.csv",
            max_length=1024,
            terminator="eos",
            join_blocks=True,
        ),
        objective=ObjectiveConfig(name="causal_lm"),
        train=TrainConfig(batch_size=8, epochs=3),
        optim=OptimConfig(lr=5e-5, schedule="linear", warmup=0, weight_decay=0.0, clip=1.0),
        output="runs/clm_gpt_neo",
    )
