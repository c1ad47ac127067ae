"""Load a config from a file, or a recipe by its name."""

import runpy
from pathlib import Path

from jaxrm.config import data_file
from jaxrm.config.run import Config
from jaxrm.errors import UserError
from jaxrm.storage.paths import with_home
from jaxrm.user_code import errors_of

_PACKAGE = Path(__file__).resolve().parents[1]
_INSTALLED = _PACKAGE / "configs"
RECIPES = _INSTALLED if _INSTALLED.is_dir() else _PACKAGE.parent / "configs"


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.py"))


def load_config(name: str | Path) -> Config:
    """Load a recipe by name, a YAML or JSON file, or a Python file that defines `get_config()`."""
    return _load(name, f"--config {name}", ())


def _load(name: str | Path, subject: str, extending: tuple[Path, ...]) -> Config:
    path = (extending[-1].parent if extending else Path()) / with_home(name)
    if not path.is_file():
        path = RECIPES / f"{str(name).removesuffix('.py')}.py"
    if not path.is_file():
        raise UserError(
            f"{subject} is not a file, nor one of the recipes: {', '.join(recipe_names())}."
        )
    if path.suffix.lower() not in data_file.SUFFIXES:
        return _run(path).as_recipe() if path.resolve().parent == RECIPES else _run(path)
    if any(map(path.samefile, extending)):
        raise UserError(f"{subject} leads back to itself.")
    settings, base = data_file.read_settings(path), Config()
    if parent := settings.pop("extends", None):
        base = _load(parent, f"{path}: extends {parent!r}", (*extending, path))
    try:
        return base.override(settings)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _run(path: Path) -> Config:
    with errors_of(path):
        config = runpy.run_path(str(path)).get("get_config", lambda: None)()
    if not isinstance(config, Config):
        raise UserError(f"{path} must define get_config(), which returns a jaxrm.Config.")
    return config
