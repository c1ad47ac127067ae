"""Train OVM's outcome verifier, which is a value head on the generator, with QLoRA."""

from jaxrm import (
    CheckpointConfig,
    Config,
    DataConfig,
    ModelConfig,
    ObjectiveConfig,
    OptimConfig,
    TrainConfig,
)


def get_config() -> Config:
    return Config(
        model=ModelConfig(
            name="longhoang06/OVM-generator",
            quantize="nf4",
            tune="lora",
            head="verifier",
            head_init="mean_embedding",
            head_dropout=0.2,
        ),
        data=DataConfig(train="longhoang06/vi-ovm-dataset", max_length=512, terminator="eos"),
        objective=ObjectiveConfig(name="verifier"),
        train=TrainConfig(batch_size=256, epochs=2),
        optim=OptimConfig(lr=5e-5, schedule="linear", weight_decay=0.01, clip=1.0),
        checkpoint=CheckpointConfig(every_epochs=1),
        output="runs/verifier_qlora",
    )
