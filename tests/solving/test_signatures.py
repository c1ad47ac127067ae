"""The public signatures repeat the fields of the commands' options, and must agree with them."""

import dataclasses
import inspect
import re

import pytest

import jaxrm
from jaxrm.cli.sampling import PolicyOptions
from jaxrm.sampling.generator import GenerateParams
from jaxrm.solving.settings import LabelParams, SearchParams


@pytest.mark.parametrize(
    ("function", "options", "other_fields"),
    [
        (jaxrm.Generator, PolicyOptions, {"model", "stop"}),
        (jaxrm.Generator.generate, GenerateParams, set()),
        (jaxrm.label, LabelParams, set()),
        (jaxrm.search, SearchParams, set()),
    ],
)
def test_keywords_are_the_flags_and_each_is_explained(function, options, other_fields):
    parameters = inspect.signature(function).parameters
    keywords = {name: p.default for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
    flags = {f.name: f.default for f in dataclasses.fields(options) if f.name not in other_fields}
    if options is SearchParams:  # Its flag is a text, since it may list several budgets.
        flags["samples"] = int(flags["samples"])
    assert keywords == flags
    explained = re.findall(r"^    (\w+): ", inspect.getdoc(function), re.MULTILINE)
    assert explained == [name for name in parameters if name != "self"]


def test_a_misspelt_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="max_tokens"):
        jaxrm.label("no/such-model", [], max_tokens=8)
