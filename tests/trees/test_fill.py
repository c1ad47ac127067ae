"""Rows are full on real data, with few shapes."""

import pytest

import jaxrm
from jaxrm.parallel import runtime
from jaxrm.training.job import TrainingJob


@pytest.mark.parametrize(
    ("recipe", "file", "batch"),
    [("rm_llama", "hh/train.jsonl", 8), ("vm_mistral", "value/train_en.json", 24)],
)
def test_an_epoch_on_one_device_is_nine_tenths_real_tokens(recipe, file, batch, shared_data):
    data = {"data.train": str(shared_data / file), "data.valid": "", "data.test": ""}
    model = {"model.name": "HuggingFaceTB/SmolLM2-135M-Instruct", "train.batch_size": batch}
    job = TrainingJob(jaxrm.load_config(recipe).override(data | model), runtime.start("fsdp=1", 1))
    packings = [job.forward.pack(job.items(step)) for step in range(job.order.steps_per_epoch)]
    assert len({b.shape for packing in packings for b in packing.batches}) <= 4
    assert sum(packing.tokens for packing in packings) >= 0.9 * sum(
        packing.slots for packing in packings
    )
