"""Load a tokenizer, and export it with a pad token that no text is scored at."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

from jaxrm.data.message import Message
from jaxrm.data.tokenization.template import OPEN_REPLY, TemplateRefusal
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.errors import UserError
from jaxrm.json_files import read_json, write_json

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
PROCESSOR_TEMPLATE = "chat_template.json"
"""The processor's file, which is the only one with a chat template in some multimodal models."""
NEW_PAD = "<|pad|>"


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in _VOCABULARIES)


def load_tokenizer(folder: Path, name: str) -> Any:
    """Load the tokenizer in `folder` without running remote code. Errors call it `name`."""
    from transformers import AutoTokenizer

    if not has_tokenizer(folder):
        raise UserError(f"{name} has no tokenizer: none of {', '.join(_VOCABULARIES)} is there.")
    try:
        # The clean-up would strip spaces before punctuation from decoded text, or warn.
        # Mistral's own tokenizer, chosen if it is installed, has no offsets and no template.
        tokenizer = AutoTokenizer.from_pretrained(
            folder,
            trust_remote_code=False,
            clean_up_tokenization_spaces=False,
            mistral_format=False,
        )
    except Exception as error:  # `tokenizers` raises plain Exceptions.
        raise UserError(f"Can't load the tokenizer of {name}: {error}") from None
    if not tokenizer.chat_template and (folder / PROCESSOR_TEMPLATE).exists():
        tokenizer.chat_template = read_json(folder / PROCESSOR_TEMPLATE).get("chat_template")
        tokenizer.has_processors_template = True
    return tokenizer


def choose_pad(tokenization: Tokenization, trained_pad: int | None) -> tuple[str, int]:
    """Return an export's pad token and its id: a special token that ends no text, or a new one.

    The classifiers of `transformers` read the last token that is not the pad id, so they would read
    too early if a text ended in it. Any text can end in the unknown token. A model that was trained
    to be read before `trained_pad` keeps that token.
    """
    tokenizer = tokenization.tokenizer
    samples = _sample_ids(tokenization)
    if trained_pad is not None and trained_pad in tokenizer.added_tokens_decoder:
        return tokenizer.convert_ids_to_tokens(trained_pad), trained_pad
    final_ids = {tokenizer.eos_token_id, tokenizer.unk_token_id}
    final_ids |= {*tokenizer.encode(tokenization.terminator, add_special_tokens=False)}
    final_ids |= {
        i for ids in samples for i in ids[-2:]
    }  # A line break may follow the end of a turn.
    if tokenizer.pad_token is not None and tokenizer.pad_token_id not in final_ids:
        return tokenizer.pad_token, tokenizer.pad_token_id
    added = tokenizer.added_tokens_decoder.items()
    free = {token.content: i for i, token in added if token.special and i not in final_ids}
    if not free:
        return NEW_PAD, len(tokenizer)
    # Some programs mask every pad id, so a token that texts don't hold at all is safer.
    used_ids = {i for ids in samples for i in ids}
    pad = min(free, key=lambda token: (free[token] in used_ids, "pad" not in token.lower()))
    return pad, free[pad]


def _sample_ids(tokenization: Tokenization) -> list[list[int]]:
    """Return the ids of a plain text, of a chat, and of a chat with a generation prompt."""
    tokenizer = tokenization.tokenizer
    turns = [Message("user", "Q"), Message("assistant", "A")]
    samples = [tokenizer.encode("Any plain text")]
    with contextlib.suppress(TemplateRefusal):
        for chat, arguments in ((turns, {}), (turns[:1], OPEN_REPLY)):
            text = tokenization.chats.template.render(chat, arguments)
            samples.append(tokenizer.encode(text, add_special_tokens=False))
    return samples


def copy_tokenizer(
    source: Path, folder: Path, pad: str | None, tokenizer_class: str | None = None
) -> None:
    """Copy a tokenizer's files, changing only the pad, the class and what version 4 can't read.

    `pad` is written unless the files already name it, since `transformers` 4 gives a class no
    default pad. `tokenizer_class` is needed in a folder without a `config.json`, which otherwise
    decides it.
    """
    for path in (path for pattern in TOKENIZER_FILES for path in source.glob(pattern)):
        copy = folder / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    config_path = folder / "tokenizer_config.json"
    map_path = folder / "special_tokens_map.json"
    saved = read_json(config_path) if config_path.exists() else {}
    changes = {"pad_token": pad} if pad and _pads_named(config_path, map_path) != {pad} else {}
    if changes and map_path.exists():
        write_json(map_path, read_json(map_path) | changes)
    if tokenizer_class:
        # `fast` is the name that `transformers` 4 knows too.
        is_generic = tokenizer_class == "TokenizersBackend"
        fast = "PreTrainedTokenizerFast" if is_generic else f"{tokenizer_class}Fast"
        if saved.get("tokenizer_class") not in (tokenizer_class, fast):
            changes["tokenizer_class"] = fast
    written = _for_transformers_4_and_5(saved | changes)
    if written != saved:
        write_json(config_path, written)


def _for_transformers_4_and_5(settings: dict[str, Any]) -> dict[str, Any]:
    """Rewrite two settings that `transformers` 5 saves and 4 fails on, in a form that both read."""
    settings = dict(settings)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return settings


def _pads_named(*files: Path) -> set[str | None]:
    """Return the pad tokens that these JSON files name."""
    contents = (read_json(file) for file in files if file.exists())
    pads = (content["pad_token"] for content in contents if "pad_token" in content)
    return {pad["content"] if isinstance(pad, dict) else pad for pad in pads}
