"""Importing jaxrm leaves its host as it was, and the private APIs that it uses are still there."""

import ast
import re
from pathlib import Path

import datasets
import jax
import numpy as np
import pytest

import jaxrm
from jaxrm.parallel.placement import row_major

PACKAGE = Path(jaxrm.__file__).parent
SOURCES = {str(p.relative_to(PACKAGE)): p.read_text() for p in sorted(PACKAGE.rglob("*.py"))}


def test_no_module_calls_or_sets_anything_of_another_as_it_is_imported():
    found = []
    for name, source in SOURCES.items():
        body = ast.parse(source).body
        imports = (s for s in body if isinstance(s, ast.Import | ast.ImportFrom))
        imported = {(a.asname or a.name).split(".")[0] for s in imports for a in s.names}
        for statement in body:
            acts = [statement.value] if isinstance(statement, ast.Expr) else []
            for act in [*acts, *getattr(statement, "targets", [])]:
                if re.match(r"\w*", ast.unparse(act))[0] in imported:
                    found.append(f"{name}: {ast.unparse(act)[:60]}")
    assert found == ["__main__.py: main()"]


@pytest.mark.parametrize(
    "spelling",
    ["save_finalize", '"_METADATA"', "experimental.layout", "dataset._fingerprint"],
)
def test_a_private_api_is_used_in_one_place(spelling):
    """`tests/resume/test_orbax.py` has the tests of the first two."""
    assert len([name for name, source in SOURCES.items() if spelling in source]) == 1


def test_a_layout_can_still_be_pinned():
    assert "LayoutConstraint" in jax.jit(row_major).lower(np.ones((2, 3))).as_text()


def test_a_data_set_s_fingerprint_still_follows_its_content():
    first, again, other = (datasets.Dataset.from_dict({"a": [n]}) for n in (1, 1, 2))
    assert first._fingerprint == again._fingerprint != other._fingerprint
