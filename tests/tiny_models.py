"""Tiny random `transformers` models, with a byte-level tokenizer of 259 ids and a table of 263."""

import copy
import importlib.util
import re

import numpy as np
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from jaxrm.doctor.inputs import save_weights

HAS_TORCH = importlib.util.find_spec("torch") is not None
if HAS_TORCH:
    import torch

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)
_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
_ALTERNATING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_ORIGINAL = {"original_max_position_embeddings": 128}
_DELTA_NET = (
    {"layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
)
_GEMMA4 = (
    _LLAMA
    | _ALTERNATING
    | {"global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"final_logit_softcapping": 3.0, "use_bidirectional_attention": "vision"}
)
FAMILIES = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "mistral": _LLAMA | {"sliding_window": 8},
    "qwen2": _LLAMA | _ALTERNATING | {"use_sliding_window": True},
    "qwen3": _LLAMA,
    "qwen3_moe": _LLAMA
    | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 28}
    | {"mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 8},
    "qwen3_5_moe_text": _LLAMA
    | _DELTA_NET
    | {"partial_rotary_factor": 0.5, "num_experts_per_tok": 3}
    | {"num_experts": 4, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 21},
    "mixtral": _LLAMA | {"num_local_experts": 4, "intermediate_size": 44, "sliding_window": 8},
    "smollm3": _LLAMA | _ALTERNATING | {"use_sliding_window": True, "no_rope_layers": [0, 1]},
    "gemma2": _LLAMA
    | _ALTERNATING
    | {"query_pre_attn_scalar": 6, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _LLAMA
    | _ALTERNATING
    | {"query_pre_attn_scalar": 6, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
    | {"rope_theta": 900.0, "rope_local_base_freq": 50.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "ministral": _LLAMA | _ALTERNATING,
    "olmo2": _LLAMA | {"attention_bias": True},
    "olmo3": _LLAMA
    | _ALTERNATING
    | {"rope_scaling": _ORIGINAL | {"rope_type": "yarn", "factor": 4.0, "truncate": False}},
    "phi3": _LLAMA
    | _ORIGINAL
    | {"head_dim": 4, "sliding_window": 8, "partial_rotary_factor": 0.5}
    | {"rope_scaling": {"type": "longrope", "short_factor": [1.5], "long_factor": [4.0]}},
    "qwen3_5_text": _LLAMA | _DELTA_NET | {"attention_bias": True, "partial_rotary_factor": 0.5},
    "qwen3_next": _LLAMA
    | _DELTA_NET
    | {"mlp_only_layers": [0], "norm_topk_prob": False, "num_experts_per_tok": 2}
    | {"num_experts": 4, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 21},
    "olmo_hybrid": _LLAMA | _DELTA_NET | {"rope_parameters": {"rope_theta": None}},
    "granite": _LLAMA
    | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    | {"embedding_multiplier": 3, "residual_multiplier": 0.4}
    | {"attention_multiplier": 0.2, "logits_scaling": 1.5},
    "ministral3": _LLAMA
    | {
        "sliding_window": 20,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0}
        | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5}
        | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "gpt_oss": _LLAMA
    | _ALTERNATING
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 20}
    | {"swiglu_limit": 1.0, "swiglu_alpha": 1.5},
    "gemma4_text": _GEMMA4
    | {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": 263}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12},
    "gemma4_unified_text": _GEMMA4 | {"attention_bias": True, "attention_k_eq_v": False},
    "gpt_neox": {
        "hidden_size": 32,
        "intermediate_size": 50,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "rotary_pct": 0.5,
    },
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "gpt_neo": {
        "hidden_size": 32,
        "num_layers": 2,
        "num_heads": 4,
        "window_size": 8,
        "attention_types": [[["global", "local"], 1]],
    },
}
_QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1} | {
    "patch_size": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 4,
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
MULTIMODAL = {
    "gemma3": (
        "gemma3_text",
        _VISION | {"image_size": 8, "patch_size": 4, "vision_use_head": False},
    ),
    "gemma4": (
        "gemma4_text",
        _VISION
        | {"num_key_value_heads": 1, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4},
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8},
    ),
    "mistral3": (
        "ministral3",
        _VISION | {"model_type": "pixtral", "image_size": 8, "patch_size": 4},
    ),
    "qwen3_5": ("qwen3_5_text", _QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_VISION),
    "qwen3_vl": ("qwen3", _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
}
"""Each one's text family, and its vision config."""
SHALLOW_GEMMA4 = {
    "num_hidden_layers": 2,
    "layer_types": ["full_attention"] * 2,
    "num_kv_shared_layers": 1,
}
"""Half as many kinds of layer to compile."""
_INSIDE = {
    "gemma4": {"pad_token_id": 0, "enable_moe_block": False, "per_layer_config": {}}
    | SHALLOW_GEMMA4,
    "gemma4_unified": {"pad_token_id": 0},
    "qwen3_vl": {
        "model_type": "qwen3_vl_text",
        "rope_parameters": {
            "rope_theta": 5e3,
            "mrope_section": [2, 1, 1],
            "mrope_interleaved": True,
        },
    },
}
"""What a text config needs inside each."""
AUTO_CLASSES = {
    "causal": transformers.AutoModelForCausalLM,
    "sequence": transformers.AutoModelForSequenceClassification,
    "token": transformers.AutoModelForTokenClassification,
}


def byte_tokenizer():
    """It adds BOS, and pads with EOS as many real ones do."""
    symbols = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def make_config(family, **changes):
    common = {"vocab_size": 263, "max_position_embeddings": 512, "num_labels": 1}
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    if family in MULTIMODAL:
        text, vision = MULTIMODAL[family]
        inside = make_config(text).to_dict() | copy.deepcopy(_INSIDE.get(family, {}))
        parts = {"text_config": inside, "vision_config": dict(vision)}
        return transformers.AutoConfig.for_model(family, **parts | {"num_labels": 1} | changes)
    settings = copy.deepcopy(common | ids | FAMILIES[family] | changes)
    return transformers.AutoConfig.for_model(family, **settings)


def has_class(family, task):
    return transformers.CONFIG_MAPPING[family] in AUTO_CLASSES[task]._model_mapping


def save_without_torch(folder, family, task, **changes):
    """For the tests that compare jaxrm with itself, on the JAX for which CI has no torch."""
    config = make_config(family, **changes)
    ending = {"causal": "ForCausalLM", "sequence": "ForSequenceClassification"}[task]
    config.architectures = [type(config).__name__.removesuffix("Config") + ending]
    config.save_pretrained(folder)
    save_weights(folder, np.dtype(np.float32))
    byte_tokenizer().save_pretrained(folder)


def save(folder, family, task, **changes):
    if not HAS_TORCH:
        return save_without_torch(folder, family, task, **changes)
    torch.manual_seed(0)
    whole = family in MULTIMODAL and task == "causal"
    auto_class = transformers.AutoModelForImageTextToText if whole else AUTO_CLASSES[task]
    model = auto_class.from_config(make_config(family, **changes))
    with torch.no_grad():  # As initialized, biases, norms and attention would hardly matter.
        for name, parameter in model.named_parameters():
            parameter += 0.15 * torch.randn_like(parameter)
            if name.endswith("A_log"):  # And a delta net would forget within a token or two.
                parameter.copy_(torch.linspace(-6, 1, len(parameter)))
            if family.startswith("gemma4") and re.search(r"\.(q_|post_\w+)norm\.weight", name):
                parameter *= 0.2  # At 1, its layers would magnify rounding several hundred times.
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


def load(folder):
    """In the stock class that the folder names."""
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    model, found = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(found.values()), found
    return model.eval()


def last_scores(model, ids):
    """A classifier's outputs at the last token of one unpadded text."""
    ids = torch.tensor([[int(i) for i in ids]])
    hidden = model.base_model(ids).last_hidden_state[0, -1]
    return (model.score if hasattr(model, "score") else model.classifier)(hidden)


def save_speller(folder):
    torch.manual_seed(0)
    model, tokenizer = AUTO_CLASSES["causal"].from_config(make_config("gpt2")), byte_tokenizer()
    with torch.no_grad():  # One hidden unit is constant, and so acts as a bias on the logits.
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, 30
        model.lm_head.weight[tokenizer.encode("abcde", add_special_tokens=False), 0] = 0.6
        model.lm_head.weight[tokenizer.eos_token_id, 0] = 0.58
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
