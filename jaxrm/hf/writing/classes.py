"""Which class of `transformers` loads an export, and the program that does so."""

import dataclasses
import importlib
from pathlib import Path

from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.reading.folder import CLASSIFIERS, ModelFolder, Task
from jaxrm.hf.reading.hub import locate
from jaxrm.hf.trained import TrainedModel
from jaxrm.hf.writing.expanding import expanding_program, needs_expanding

_FLOAT32 = "dtype=torch.float32,  # Or bfloat16, for half the memory and less exact scores."
_NF4 = """\
quantization_config=BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        llm_int8_skip_modules=["score", "classifier", "lm_head", "embed_out"],
    ),"""
_MXFP4 = "quantization_config=Mxfp4Config(dequantize=True),"
_WIDEN_MXFP4 = """\
for weight in model.parameters():  # Some versions expand MXFP4 to bfloat16, whatever the dtype.
    if weight.dtype == torch.bfloat16:
        weight.data = weight.data.to(model.dtype)
"""
"""Without it, `transformers` on a GPU would round the activations too."""

_OWN_CLASS = '''\
from transformers.modeling_outputs import TokenClassifierOutput


class {name}({prefix}PreTrainedModel):
    """`transformers` has no such class. This one gives the outputs at every token."""

    config_class = {config}

    def __init__(self, config):
        super().__init__(config)
        self.model = AutoModel.from_config(config)
        width = config.get_text_config().hidden_size
        self.score = torch.nn.Linear(width, config.num_labels, bias={bias})
        self.post_init()

    def forward(self, input_ids, attention_mask=None, **_):
        found = self.model(input_ids=input_ids, attention_mask=attention_mask)
        return TokenClassifierOutput(logits=self.score(found.last_hidden_state))

'''

_TWO_LAYERS = '''\

class RewardModel(Qwen2ForTokenClassification):
    """The Auto classes would put a new, random layer in place of this head."""

    def __init__(self, config):
        super().__init__(config)
        width, linear = config.hidden_size, torch.nn.Linear
        self.score = torch.nn.Sequential(
            linear(width, width), torch.nn.ReLU(), linear(width, config.num_labels)
        )

'''


@dataclasses.dataclass(frozen=True)
class LoadingClass:
    name: str
    multimodal: bool
    """Whether it holds the text model inside a multimodal one."""
    stock: bool = True
    """If not, the export's card defines it."""
    auto: bool = True
    """Whether the Auto class of its task finds it."""


def base_name(model: ModelDefinition) -> str:
    """A hub id, or a path that holds from any working directory."""
    folder = Path(model.base.weights)
    return str(folder.resolve()) if folder.is_dir() else model.base.weights


def loading_class(base: ModelFolder, task: Task, as_adapter: bool) -> LoadingClass:
    """An adapter is loaded onto its base. A merged model leaves the towers out, if it can."""
    # Without torch, the package's attribute of this name is a stand-in that raises.
    modeling_auto = importlib.import_module("transformers.models.auto.modeling_auto")

    classes = {
        "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        "sequence": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        "token": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    }[task]
    text = classes.get(base.family.model_type)
    whole = classes.get(base.multimodal.model_type) if base.multimodal else None
    needs_whole = as_adapter and base.multimodal is not None
    if text and not needs_whole:
        return LoadingClass(text, multimodal=False)
    if whole:
        return LoadingClass(whole, multimodal=whole != text)
    prefix = class_prefix(base, needs_whole)
    if task == "causal":
        return LoadingClass(f"{prefix}ForConditionalGeneration", multimodal=True, auto=False)
    return LoadingClass(prefix + CLASSIFIERS[task], needs_whole, stock=False, auto=False)


def class_prefix(base: ModelFolder, multimodal: bool) -> str:
    return (base.multimodal if multimodal and base.multimodal else base.family).class_prefix


def why_no_stock_class(base: ModelFolder, task: Task, as_adapter: bool) -> str | None:
    if (found := loading_class(base, task, as_adapter)).stock:
        return None
    advice = ""
    if task == "token" and loading_class(base, "sequence", as_adapter).stock:
        advice = " A head without a bias that is read only at the last token has a stock class."
    return (
        f"transformers has no {found.name}, so its Auto classes won't load this run's export. "
        "`jaxrm score` and `jaxrm serve` will, and so will the program in the export's README.md, "
        f"which defines that class and needs no jaxrm.{advice}"
    )


def why_verl_fails(trained: TrainedModel, as_adapter: bool) -> str | None:
    """Say why verl would not load this critic's head, which it seeks only by the Auto class."""
    found = loading_class(trained.model.base, "token", as_adapter=False)
    if trained.two_layers:
        return "verl would put a random head in the place of this critic's, which has two layers."
    if not found.stock:
        return (
            f"transformers has no token classifier for {trained.model.base.family.model_type}, so "
            "verl would give this critic a random head."
        )
    if found.multimodal:
        return (
            f"verl gives this critic a random head unless its transformers has {found.name}. "
            "verl 0.9 allows versions that lack it, such as 5.5."
        )
    if as_adapter:
        return "verl and OpenRLHF load no adapter as a critic. Export it with --format merged."
    return None


def loading_program(trained: TrainedModel, as_adapter: bool) -> str:
    """The start of a model card's program, which defines `model` and `tokenizer`."""
    model, base = trained.model, trained.model.base
    found = loading_class(base, trained.task, as_adapter)
    suffix = CLASSIFIERS.get(trained.task, "ForCausalLM")
    expands = as_adapter and needs_expanding(base)
    # An Auto class takes no weights but a folder's.
    loader = f"AutoModel{suffix}" if found.auto and not expands else found.name
    place = locate(base_name(model))
    # PEFT's Auto classes know only stock classes, and no base in a subfolder.
    in_two_steps = as_adapter and (expands or not found.auto or bool(place.subfolder))
    of_peft = "PeftModel" if in_two_steps else f"AutoPeftModel{suffix}"
    imports, definition, arguments = ["AutoTokenizer"], "", ['attn_implementation="eager",']
    if trained.two_layers:
        loader, definition = "RewardModel", _TWO_LAYERS
        imports.append("Qwen2ForTokenClassification")
    elif not found.stock:
        prefix = class_prefix(base, found.multimodal)
        config = f"{prefix}Config" if found.multimodal else type(base.config).__name__
        imports += ["AutoModel", config, f"{prefix}PreTrainedModel"]
        bias = trained.task == "token"
        definition = _OWN_CLASS.format(name=loader, prefix=prefix, config=config, bias=bias)
    elif in_two_steps or not as_adapter:
        imports.append(loader)
    if as_adapter:
        arguments.append(_FLOAT32)
        if model.head and not expands:
            arguments.append(f"num_labels={model.head.outputs},")
        if base.task != "causal" and len(base.config.id2label) != len(trained.score_spec.outputs):
            arguments.append("ignore_mismatched_sizes=True,  # The adapter has its own head.")
        if base.small_floats == "MXFP4":
            imports.append("Mxfp4Config")
            arguments.append(_MXFP4)
        elif model.code_book and not base.quantization:
            imports.append("BitsAndBytesConfig")
            arguments.append(_NF4)

    other_imports = loading = ""
    if not as_adapter:
        loading = f'model = {loader}.from_pretrained(folder, attn_implementation="eager").eval()\n'
    elif in_two_steps:
        where = {"revision": place.revision, "subfolder": place.subfolder}
        first = [f"{place.name!r},", *(f"{k}={v!r}," for k, v in where.items() if v)]
        if expands:
            labels = model.head.outputs if model.head else None
            other_imports, loading = expanding_program(base, place, labels)
            imports.append("AutoConfig")
            first = ["None,", "config=config,", "state_dict=state,"]
        loading += f"base = {_call(loader, first + arguments)}\n"
        loading += "model = PeftModel.from_pretrained(base, folder).eval()\n"
    else:
        loading = f"model = {_call(of_peft, ['folder,', *arguments])}.eval()\n"
    if as_adapter:
        text_config = "config.get_text_config()" if found.multimodal else "config"
        loading += f"model.{text_config}.pad_token_id = tokenizer.pad_token_id\n"
        loading += _WIDEN_MXFP4 if base.small_floats == "MXFP4" else ""
    return (
        f"{other_imports}import torch\n"
        + (f"from peft import {of_peft}\n" if as_adapter else "")
        + f"from transformers import {', '.join(sorted(imports))}\n{definition}\n"
        + f'folder = "."  # Where this {"adapter" if as_adapter else "model"} is.\n'
        + 'tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="right")\n'
        + loading
    )


def _call(loader: str, arguments: list[str]) -> str:
    return f"{loader}.from_pretrained(\n" + "".join(f"    {line}\n" for line in arguments) + ")"
