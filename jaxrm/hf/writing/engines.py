"""The part of a model card that says how vLLM and SGLang serve the export."""

from jaxrm.hf.trained import TrainedModel
from jaxrm.hf.writing.classes import loading_class

_SGLANG_CLASSIFIERS = [
    f"{prefix}ForSequenceClassification" for prefix in ("Llama", "Qwen2", "Qwen3", "Gemma2")
]
_VLLM = "vllm serve . --dtype bfloat16"
_SGLANG = "python -m sglang.launch_server --model-path . --dtype bfloat16"
_TYPE = (
    "Name the type: left alone, both can run float32 weights in float16, which may overflow. "
    "Scores round more in bfloat16 than in the program above."
)
_IDS = (
    "Neither adds a prefix or a terminator to a text, so send the ids that `encode` gives. "
    'To vLLM, post `{{"input": [ids], "use_activation": false}}` at `{route}`; without that '
    "setting it returns probabilities."
)


def engines_section(trained: TrainedModel, as_adapter: bool) -> list[str]:
    return ["## In vLLM and SGLang", "", *_advice(trained, as_adapter), ""]


def _advice(trained: TrainedModel, as_adapter: bool) -> list[str]:
    base, task = trained.model.base, trained.task
    if as_adapter:
        return ["Merge it first, with `jaxrm export . --format merged --output FOLDER`."]
    if task == "causal":
        return ["```sh", _VLLM, _SGLANG, "```", "", _TYPE]
    found = loading_class(base, task, as_adapter)
    if task == "token" and base.family.token_head != "score":
        return ["Neither has a place for this head. Use `jaxrm serve .`, which has vLLM's routes."]
    commands = [f"{_VLLM} --runner pooling"]
    remarks = [_TYPE, _IDS.format(route="/classify" if task == "sequence" else "/pooling")]
    if task == "token":
        remarks.append("That route gives the outputs at many tokens, and not only the last.")
    if found.name in _SGLANG_CLASSIFIERS:
        commands.append(f"{_SGLANG} --is-embedding")
        remarks.append(
            'To SGLang, post `{"input_ids": [ids]}` at `/classify`; the scores are in `embedding`.'
        )
    else:
        remarks.append("For SGLang, no command is known that gives these scores.")
    return ["```sh", *commands, "```", "", " ".join(remarks)]
