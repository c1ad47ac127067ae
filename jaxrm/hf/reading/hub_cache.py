"""Ask the `huggingface_hub` cache which files of a model it holds, and which don't exist.

A file that was never requested is in neither group, and must not be treated as absent.
"""

import contextlib
import dataclasses
from collections.abc import Iterable
from pathlib import Path

from jaxrm.json_files import read_json


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A snapshot is one commit of a cached repository. File names are relative to `subfolder`."""

    repository: str
    commit: str
    subfolder: str

    @classmethod
    def cached(cls, repository: str, revision: str | None, subfolder: str) -> "Snapshot | None":
        """Return the commit that `revision` last resolved to, if the cache has it."""
        import huggingface_hub as hub

        try:
            resolution = hub.resolve_revision(repository, revision=revision, local_files_only=True)
        except hub.errors.RevisionResolutionError:
            return None
        snapshot = cls(repository, resolution.resolved, subfolder)
        return snapshot if snapshot.folder.is_dir() else None

    @property
    def _root(self) -> Path:
        from huggingface_hub import constants
        from huggingface_hub.file_download import repo_folder_name

        name = repo_folder_name(repo_id=self.repository, repo_type="model")
        return Path(constants.HF_HUB_CACHE, name)

    @property
    def folder(self) -> Path:
        return self._root / "snapshots" / self.commit / self.subfolder

    def path_of(self, file: str) -> str:
        """Return the file's name in the repository."""
        return Path(self.subfolder, file).as_posix()

    def unknown(self, files: Iterable[str]) -> list[str]:
        """Return those of `files` that the cache lacks, and that may exist."""
        import huggingface_hub as hub

        all_paths = {file: self.path_of(file) for file in files}
        paths = {
            file: path
            for file, path in all_paths.items()
            if hub.try_to_load_from_cache(self.repository, path, revision=self.commit) is None
        }
        try:  # `hf download` leaves a list of all files.
            tree = hub.get_cached_repo_tree(self.repository, revision=self.commit)
        except hub.errors.CachedRepoTreeNotFoundError:
            return list(paths)
        listed = {entry.path for entry in tree}
        return [file for file, path in paths.items() if path in listed]

    def record_absent(self, file: str) -> None:
        """Record in the cache that `file` does not exist at this commit.

        The client does this itself only if the reply names a commit, which a mirror's may not.
        """
        mark = self._root / ".no_exist" / self.commit / self.path_of(file)
        with contextlib.suppress(OSError):  # The cache may be read-only.
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()

    def record_as(self, revision: str | None) -> None:
        """Make `revision` resolve to this commit when the hub can't be reached."""
        from huggingface_hub.file_download import _cache_commit_hash_for_specific_revision

        with contextlib.suppress(OSError):
            _cache_commit_hash_for_specific_revision(
                str(self._root), revision or "main", self.commit
            )

    @property
    def is_not_jaxrm_export(self) -> bool:
        """Return whether the config lacks `dtype` or `torch_dtype`. jaxrm's exports have both."""
        config = self.folder / "config.json"
        return config.exists() and not read_json(config).keys() >= {"dtype", "torch_dtype"}

    @property
    def may_have_value_head(self) -> bool:
        """Return whether this is a causal LM from LLaMA-Factory, which saves a head separately.

        That trainer loads every tokenizer with these two settings, so they are saved with it.
        """
        config, tokenizer = self.folder / "config.json", self.folder / "tokenizer_config.json"
        if not (config.exists() and tokenizer.exists()):
            return False
        is_classifier = "Classification" in str(read_json(config).get("architectures"))
        settings = read_json(tokenizer).keys()
        return settings >= {"padding_side", "split_special_tokens"} and not is_classifier
