"""One of two processes that import a model: `FOLDER PORT INDEX`. Prints the share that it read."""

import collections
import json
import math
import sys

import jax

from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.reading import tensors
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.models.config import ModelConfig
from jaxrm.nn.weight import FLOAT32
from jaxrm.parallel import runtime
from jaxrm.parallel.placement import place_all

sys.modules["torch"] = None  # Importing it would take longer than all the rest.
folder, port, index = sys.argv[1:]
entries = collections.Counter()


def counting(path, name, *where, read=tensors._read_safetensor):
    block = read(path, name, *where)
    entries[name] += block.size
    return block


tensors._read_safetensor = counting
runtime.emulate(2)
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
base = ModelFolder(folder)
model = ModelDefinition(base, ModelConfig(folder), outputs=None, logits=True, dtype=FLOAT32)
place_all(model.param_specs, model.initial_readers(), runtime.start("fsdp=4", 2))
shapes = {name: tensor.shape for name, tensor in base.tensors.items() if len(tensor.shape) == 2}
print(json.dumps({name: entries[name] / math.prod(shape) for name, shape in shapes.items()}))
