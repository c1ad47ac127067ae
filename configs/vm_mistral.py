"""Train ReST-MCTS's value model, which rates a problem's first steps from 0 to 1."""

from jaxrm import Config, DataConfig, ModelConfig, ObjectiveConfig, OptimConfig, TrainConfig


def get_config() -> Config:
    return Config(
        model=ModelConfig(
            name="meta-math/MetaMath-Mistral-7B",
            head="vocabulary",
            head_bias=True,
            head_init="zero",
        ),
        data=DataConfig(
            train="data/train_en.json",
            valid="data/valid_en.json",
            test="data/test_en.json",
            max_length=900,
            terminator="none",
        ),
        objective=ObjectiveConfig(name="regression"),
        train=TrainConfig(batch_size=24, epochs=2),
        optim=OptimConfig(lr=1e-6, schedule="linear", weight_decay=0.0, clip=1.0),
        output="runs/vm_mistral",
    )
