"""Train an encoder that turns a document into 32 vectors, which a frozen LM attends to."""

from jaxrm import Config, DataConfig, ModelConfig, ObjectiveConfig, OptimConfig, TrainConfig


def get_config() -> Config:
    return Config(
        model=ModelConfig(
            name="meta-llama/Llama-2-7b-chat-hf",
            encoder="FacebookAI/roberta-base",
            tune="head",
        ),
        data=DataConfig(train="data/train.jsonl", form="long", max_length=256),
        objective=ObjectiveConfig(name="answer"),
        train=TrainConfig(batch_size=32, epochs=3),
        optim=OptimConfig(
            lr=1.5e-5, schedule="quadratic", warmup=0.05, beta2=0.96, weight_decay=0.02, clip=1.0
        ),
        output="runs/encoder_llama",
    )
