"""Run the PyTorch side: TRL's `RewardTrainer`, `transformers`' `Trainer`, or sorted batches."""

import time
from typing import Any

import datasets
import torch
import transformers

from cpu_suite.task import BATCH_SIZES, LEARNING_RATE, Answer, Task, serve, time_passes

SCORING_BATCH = 4
"""The texts in a batch: enough for a CPU's matmuls, and few enough to need little padding."""


class StepClock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = time.time()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ended = time.time()
        self.seconds.append(self.ended - self.began)


def load(task: Task) -> tuple[Any, Any]:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        task.model, dtype=torch.float32, attn_implementation="sdpa"
    )
    model.config.use_cache = False
    return model, transformers.AutoTokenizer.from_pretrained(task.model)


def train(task: Task) -> Answer:
    batch_size = BATCH_SIZES[task.data]
    micro_batch = task.micro_batch or batch_size
    settings = {
        "output_dir": task.folder,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch_size // micro_batch,
        "gradient_checkpointing": task.checkpointing,
        "num_train_epochs": task.repeats or 1,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "use_cpu": True,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no" if task.repeats else "epoch",
        "report_to": "none",
    }
    make = reward_trainer if task.data == "hh" else value_trainer
    trainer = make(task, settings)
    trainer.add_callback(clock := StepClock())
    trainer.train()
    if not task.repeats:
        trainer.save_model()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return Answer(clock.seconds, losses, len(clock.seconds), clock.ended)


def reward_trainer(task: Task, settings: dict[str, Any]) -> Any:
    import trl

    model, tokenizer = load(task)
    # TRL's default pads on to a multiple of 128, which only slows a CPU down.
    config = trl.RewardConfig(max_length=task.max_length, pad_to_multiple_of=None, **settings)
    pairs = datasets.Dataset.from_list(task.read())
    return trl.RewardTrainer(model, config, train_dataset=pairs, processing_class=tokenizer)


def value_trainer(task: Task, settings: dict[str, Any]) -> Any:
    model, tokenizer = load(task)
    examples = [
        {"input_ids": ids, "labels": float(record["label"])}
        for ids, record in zip(encode(task, tokenizer), task.read(), strict=True)
    ]
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(**settings),
        data_collator=transformers.DataCollatorWithPadding(tokenizer),
        train_dataset=datasets.Dataset.from_list(examples),
    )
    trainer.model_accepts_loss_kwargs = False  # Or micro-batches' losses are summed, not averaged.
    return trainer


def encode(task: Task, tokenizer: Any) -> list[list[int]]:
    records = task.read()
    if task.data == "hh":
        texts = [r["prompt"] + r[side] for r in records for side in ("chosen", "rejected")]
    else:
        texts = [record["prompt_answer"] for record in records]
    return tokenizer(texts, truncation=True, max_length=task.max_length).input_ids


def score(task: Task) -> Answer:
    model, tokenizer = load(task)

    @torch.inference_mode()
    def one_pass() -> list[float]:
        texts = encode(task, tokenizer)
        scores = torch.empty(len(texts))
        for batch in torch.tensor([len(ids) for ids in texts]).argsort().split(SCORING_BATCH):
            padded = tokenizer.pad({"input_ids": [texts[i] for i in batch]}, return_tensors="pt")
            # Padding on the right needs no mask, which lets attention take its causal kernel.
            scores[batch] = model(padded.input_ids).logits[:, 0]
        return scores.tolist()

    return time_passes(one_pass, task, warm_up=False)


if __name__ == "__main__":
    serve(train, score)
