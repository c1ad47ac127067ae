"""Choose the `transformers` class that loads an export, and write the code that loads it."""

import dataclasses
import importlib
import textwrap
from pathlib import Path

from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.reading.folder import CLASSIFIERS, ModelFolder, Task
from jaxrm.hf.reading.hub import parse_model_name
from jaxrm.hf.trained import TrainedModel
from jaxrm.hf.writing.base_conversion import conversion_program, needs_conversion

_FLOAT32 = "dtype=torch.float32,  # Or bfloat16, for half the memory and less exact scores."
_NF4 = """\
quantization_config=BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        llm_int8_skip_modules=["score", "classifier", "lm_head", "embed_out"],
    ),"""
_MXFP4 = "quantization_config=Mxfp4Config(dequantize=True),"
_WIDEN_MXFP4 = """\
for weight in model.parameters():  # Some versions dequantize MXFP4 to bfloat16 in any case.
    if weight.dtype == torch.bfloat16:
        weight.data = weight.data.to(model.dtype)
"""
"""Code that upcasts MXFP4 weights. Otherwise a GPU would round the activations to bfloat16 too."""

_CUSTOM_CLASS = '''\
from transformers.modeling_outputs import TokenClassifierOutput


class {name}({prefix}PreTrainedModel):
    """`transformers` has no such class. This one returns the head's outputs at every token."""

    config_class = {config}

    def __init__(self, config):
        super().__init__(config)
        self.model = AutoModel.from_config(config)
        width = config.get_text_config().hidden_size
        self.score = torch.nn.Linear(width, config.num_labels, bias={bias})
        self.post_init()

    def forward(self, input_ids, attention_mask=None, **_):
        outputs = self.model(input_ids=input_ids, attention_mask=attention_mask)
        return TokenClassifierOutput(logits=self.score(outputs.last_hidden_state))

'''

_TWO_LAYERS = '''\

class RewardModel(Qwen2ForTokenClassification):
    """This class has the two-layer head, which the Auto classes would initialize at random."""

    def __init__(self, config):
        super().__init__(config)
        width, linear = config.hidden_size, torch.nn.Linear
        self.score = torch.nn.Sequential(
            linear(width, width), torch.nn.ReLU(), linear(width, config.num_labels)
        )

'''


@dataclasses.dataclass(frozen=True)
class LoadingClass:
    """This describes the `transformers` class that loads an export."""

    name: str
    multimodal: bool
    """Whether it holds the text model inside a multimodal one."""
    stock: bool = True
    """Whether `transformers` has this class. If not, the model card defines it."""
    auto: bool = True
    """Whether the Auto class of its task finds it."""


def base_name(model: ModelDefinition) -> str:
    """Return the base model's hub id, URL or absolute path."""
    folder = Path(model.base.weights)
    return str(folder.resolve()) if folder.is_dir() else model.base.weights


def loading_class(base: ModelFolder, task: Task, as_adapter: bool) -> LoadingClass:
    """Return the class that loads an export of `base` for `task`.

    An adapter needs a class that fits its base. A merged model drops a multimodal base's towers, if
    a text-only class exists.
    """
    # Without torch, the package's attribute of this name is a placeholder that raises.
    modeling_auto = importlib.import_module("transformers.models.auto.modeling_auto")

    classes = {
        "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        "sequence": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        "token": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    }[task]
    text_class = classes.get(base.family.model_type)
    multimodal_class = classes.get(base.multimodal.model_type) if base.multimodal else None
    needs_multimodal = as_adapter and base.multimodal is not None
    if text_class and not needs_multimodal:
        return LoadingClass(text_class, multimodal=False)
    if multimodal_class:
        return LoadingClass(multimodal_class, multimodal=multimodal_class != text_class)
    prefix = class_prefix(base, needs_multimodal)
    if task == "causal":
        return LoadingClass(f"{prefix}ForConditionalGeneration", multimodal=True, auto=False)
    return LoadingClass(prefix + CLASSIFIERS[task], needs_multimodal, stock=False, auto=False)


def class_prefix(base: ModelFolder, multimodal: bool) -> str:
    return (base.multimodal if multimodal and base.multimodal else base.family).class_prefix


def why_no_stock_class(base: ModelFolder, task: Task, as_adapter: bool) -> str | None:
    """Return a warning if `transformers` has no class for this export, or else None."""
    model_class = loading_class(base, task, as_adapter)
    if model_class.stock:
        return None
    advice = ""
    if task == "token" and loading_class(base, "sequence", as_adapter).stock:
        advice = " A head without a bias that is read only at the last token has a stock class."
    return (
        f"transformers has no {model_class.name}, so its Auto classes won't load this run's "
        "export. `jaxrm score` and `jaxrm serve` will, and so will the program in the export's "
        f"README.md, which defines that class and needs no jaxrm.{advice}"
    )


def why_verl_fails(trained: TrainedModel, as_adapter: bool) -> str | None:
    """Return why verl, which uses the Auto class, would not load this critic's head, or None."""
    model_class = loading_class(trained.definition.base, "token", as_adapter=False)
    if trained.two_layers:
        return "verl would replace this critic's two-layer head with a random head."
    if not model_class.stock:
        model_type = trained.definition.base.family.model_type
        return (
            f"transformers has no token classifier for {model_type}, so "
            "verl would give this critic a random head."
        )
    if model_class.multimodal:
        return (
            f"verl gives this critic a random head unless its transformers has {model_class.name}. "
            "verl 0.9 allows versions that lack it, such as 5.5."
        )
    if as_adapter:
        return "verl and OpenRLHF load no adapter as a critic. Export it with --format merged."
    return None


def loading_program(trained: TrainedModel, as_adapter: bool) -> str:
    """Return the start of a model card's program, which defines `model` and `tokenizer`."""
    base = trained.definition.base
    model_class = loading_class(base, trained.task, as_adapter)
    suffix = CLASSIFIERS.get(trained.task, "ForCausalLM")
    converts_base = as_adapter and needs_conversion(base)
    # An Auto class takes no `state_dict` argument.
    loader = f"AutoModel{suffix}" if model_class.auto and not converts_base else model_class.name
    location = parse_model_name(base_name(trained.definition))
    # PEFT's Auto classes need a base that has an Auto class, and is not in a subfolder.
    loads_base_first = as_adapter and (
        converts_base or not model_class.auto or bool(location.subfolder)
    )

    imports = ["AutoTokenizer"]
    definition = ""
    if trained.two_layers:
        loader, definition = "RewardModel", _TWO_LAYERS
        imports.append("Qwen2ForTokenClassification")
    elif not model_class.stock:
        prefix = class_prefix(base, model_class.multimodal)
        config = f"{prefix}Config" if model_class.multimodal else type(base.config).__name__
        imports += ["AutoModel", config, f"{prefix}PreTrainedModel"]
        bias = trained.task == "token"
        definition = _CUSTOM_CLASS.format(name=loader, prefix=prefix, config=config, bias=bias)
    elif loads_base_first or not as_adapter:
        imports.append(loader)

    other_imports = "import torch\n"
    if not as_adapter:
        loading = f'model = {loader}.from_pretrained(folder, attn_implementation="eager").eval()\n'
    else:
        arguments, argument_imports = _base_arguments(trained, converts_base)
        imports += argument_imports
        peft_class = "PeftModel" if loads_base_first else f"AutoPeftModel{suffix}"
        other_imports += f"from peft import {peft_class}\n"
        if converts_base:
            labels = trained.definition.head.outputs if trained.definition.head else None
            conversion_imports, loading = conversion_program(base, location, labels)
            other_imports = conversion_imports + other_imports
            imports.append("AutoConfig")
            source = ["None,", "config=config,", "state_dict=state,"]
        else:
            loading = ""
            options = {"revision": location.revision, "subfolder": location.subfolder}
            source = [f"{location.name!r},"]
            source += [f"{key}={value!r}," for key, value in options.items() if value]
        if loads_base_first:
            loading += f"base = {_call(loader, source + arguments)}\n"
            loading += "model = PeftModel.from_pretrained(base, folder).eval()\n"
        else:
            loading += f"model = {_call(peft_class, ['folder,', *arguments])}.eval()\n"
        text_config = "config.get_text_config()" if model_class.multimodal else "config"
        loading += f"model.{text_config}.pad_token_id = tokenizer.pad_token_id\n"
        if base.float_format == "MXFP4":
            loading += _WIDEN_MXFP4
    return (
        other_imports
        + f"from transformers import {', '.join(sorted(imports))}\n{definition}\n"
        + f'folder = "."  # The folder of this {"adapter" if as_adapter else "model"}.\n'
        + 'tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="right")\n'
        + loading
    )


def _base_arguments(trained: TrainedModel, converts_base: bool) -> tuple[list[str], list[str]]:
    """Return the keyword arguments that load an adapter's base, and the imports that they need."""
    model = trained.definition
    base = model.base
    arguments = ['attn_implementation="eager",', _FLOAT32]
    if model.head and not converts_base:
        arguments.append(f"num_labels={model.head.outputs},")
    if base.task != "causal" and len(base.config.id2label) != len(trained.score_spec.outputs):
        arguments.append("ignore_mismatched_sizes=True,  # The adapter has its own head.")
    if base.float_format == "MXFP4":
        return [*arguments, _MXFP4], ["Mxfp4Config"]
    if model.quant_type and not base.quantization:
        return [*arguments, _NF4], ["BitsAndBytesConfig"]
    return arguments, []


def _call(loader: str, arguments: list[str]) -> str:
    """Return the code of a `from_pretrained` call with one argument on each line."""
    return f"{loader}.from_pretrained(\n" + "".join(f"    {line}\n" for line in arguments) + ")"


def indented(code: str) -> str:
    return textwrap.indent(code, "    ")
