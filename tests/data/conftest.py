import functools
import importlib.util
import json
from pathlib import Path

import pytest
import tokenizers
import transformers

from jaxrm.data.config import DataConfig
from jaxrm.data.prepare import load_examples, load_splits
from jaxrm.data.tokenization.texts import Tokenization, TokenizationSettings

# Like ChatML, it ends a turn with a line break; like Llama 3's, it writes BOS and trims replies.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ raise_exception('unknown role') if m.role not in ['system', 'user', 'assistant'] }}"
    "{{ '<|turn|>' + m.role + '\n' + m.content | trim + '<|end|>\n' }}{% endfor %}"
    "{{ '<|turn|>assistant\n' if add_generation_prompt }}"
)
CORPUS = "the answer is right.\nthe question is wrong.\n\nuser assistant system one two three "


def small_tokenizer(adds="<s> $A", template=TEMPLATE, corpus=CORPUS, breaks=r"\s"):
    """A byte-level BPE whose tokens fuse a space with its word, and a stop with a line break."""
    backend, pieces = tokenizers.Tokenizer(tokenizers.models.BPE()), r" ?\w+|[^\w\s]+\n*|" + breaks
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(pieces), "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<|turn|>", "<|end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([corpus], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=adds, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


class Data:
    """Loads data with one tokenizer, and with `DataConfig`'s fields as keywords."""

    def __init__(self, tokenizer, folder):
        self.tokenizer, self.folder = tokenizer, folder

    def using(self, tokenizer):
        return Data(tokenizer, self.folder)

    def config(self, **fields):
        return DataConfig(**{"cache_dir": str(self.folder / "cache"), **fields})

    def tokenization(self, **fields):
        settings = TokenizationSettings.from_config(self.config(**fields))
        return Tokenization(self.tokenizer, settings, self.tokenizer)

    def load(self, source, *, kinds=None, scoring=False, mode=None, **fields):
        tokenization, config = self.tokenization(**fields).but(mode), self.config(**fields)
        return load_examples(source, tokenization, config=config, kinds=kinds, scoring=scoring)

    def splits(self, *, kinds=("preference", "labelled"), seed=0, **fields):
        return load_splits(
            self.config(**fields), self.tokenization(**fields), kinds=kinds, seed=seed
        )

    def write(self, name, content):
        """Saves bytes, text, or records as JSON Lines."""
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    def decode(self, ids):
        return self.tokenizer.decode(ids)

    def stock(self, *turns, **arguments):
        """The ids that `transformers` gives a chat."""
        chat = self.tokenizer.apply_chat_template(list(turns), return_dict=True, **arguments)
        return chat.input_ids

    def ids(self, source, **options):
        examples = self.load(source, max_length=4096, **options)
        return [text.ids.tolist() for example in examples for text in example.texts]

    def texts(self, example):
        return [self.decode(text.ids) for text in example.texts]


@pytest.fixture(scope="session")
def make_tokenizer():
    return small_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return small_tokenizer()


@pytest.fixture(scope="session")
def smollm():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def roberta():
    return transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base")


@pytest.fixture(scope="session")
def templated():
    """`templated(name)` is the small tokenizer with one of the real templates in TRL's package."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return functools.cache(
        lambda name, **more: small_tokenizer(
            template=(folder / f"{name}.jinja").read_text(), **more
        )
    )


@pytest.fixture
def qwen(data, templated):
    return data.using(templated("qwen2_5"))


@pytest.fixture
def data(tokenizer, tmp_path):
    return Data(tokenizer, tmp_path)
