"""Trace each of jaxrm's programs once in a test session, whichever process asks for it.

JAX's compile cache is looked up only after a program has been traced and lowered, and for a tiny
model that is most of a run's time. Tests of resuming, serving and searching start the same few
runs again and again, so for them an executable is kept under a digest of all that its function
can reach. Nothing is shared while a test has patched code that is traced. A test that counts
compilations must stay out of `conftest.SHARING_PROGRAMS`.
"""

import contextlib
import functools
import hashlib
import importlib
import os
import pickle
import pkgutil
import sys
import types
from unittest import mock

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from local_runs.processes import Children

from jaxrm.checkpoints import checkpoint
from jaxrm.parallel.compiling import BackgroundCompiler
from jaxrm.parallel.sharding import ParamSpec

TRACED = (
    *("jaxrm.nn", "jaxrm.models", "jaxrm.objectives", "jaxrm.parallel.programs"),
    *("jaxrm.sampling.programs", "jaxrm.training.optimizer", "jaxrm.training.step"),
)
_CHOICE_OF_DEVICES = ("jax_num_cpu_devices", "jax_platforms")
_CACHE_EVENTS = ("compile_requests_use_cache", "cache_hits")
_TOLD_BY_REPR = (
    type,
    types.ModuleType,
    types.BuiltinFunctionType,
    np.dtype,
    PartitionSpec,
    ParamSpec,
)
_OWN_CACHE_KEY = {"xla_cpu_collective_call_warn_stuck_seconds": 601}
"""It changes no code. But what another test has left in JAX's cache could not be saved here."""
_jit, _eval_shape = jax.jit, jax.eval_shape
_JITTED = type(_jit(abs))


def describe(value, path=()):
    """Nested tuples of plain values. Equal descriptions mean equal state, in any process."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, _TOLD_BY_REPR):
        return repr(value)
    if isinstance(value, Mesh):
        return repr(value), str(value.device_ids.tolist())
    if isinstance(value, NamedSharding):
        return describe(value.mesh), repr(value)
    if id(value) in path:
        return "again", path.index(id(value))
    inner = functools.partial(describe, path=(*path, id(value)))
    if type(value) in (tuple, list):
        return type(value).__name__, *map(inner, value)
    if type(value) is dict:
        return "dict", *map(inner, value.items())
    if isinstance(value, set | frozenset):
        return "set", *sorted(repr(inner(item)) for item in value)
    if isinstance(value, SharedProgram | _JITTED):
        return "jit", inner(value.__wrapped__)
    if isinstance(value, types.MethodType):
        return "method", inner(value.__func__), inner(value.__self__)
    if isinstance(value, types.FunctionType):
        code, cells = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        state = inner([cells, value.__defaults__, value.__kwdefaults__])
        return code.co_filename, code.co_firstlineno, code.co_code, state
    recipe = value.__reduce_ex__(4)  # How pickle would make it again. It raises if it can't.
    if isinstance(recipe, str):
        return recipe
    return inner([list(part) if hasattr(part, "__next__") else part for part in recipe])


def _traced_namespaces():
    importlib.import_module("jaxrm.training.step")
    for module in pkgutil.iter_modules(sys.modules["jaxrm.objectives"].__path__):
        importlib.import_module(f"jaxrm.objectives.{module.name}")
    modules = [module for name, module in sys.modules.items() if name.startswith(TRACED)]
    values = [value for module in modules for value in vars(module).values()]
    classes = {v for v in values if isinstance(v, type) and v.__module__.startswith("jaxrm.")}
    return [vars(owner) for owner in (*modules, *classes)]


class Store:
    """Executables by their digests, in a folder that is new for each session."""

    def __init__(self, folder):
        self.folder, self._loaded = folder, {}
        self._code = [(names, dict(names)) for names in _traced_namespaces()]

    def code_is_patched(self):
        return any(
            names.get(name) is not value
            for names, before in self._code
            for name, value in before.items()
        )

    def get(self, state, lower, setting):
        """`state` decides what `lower` gives. With that, `setting` decides the executable."""
        link = self.folder / _digest(state)
        if link not in self._loaded and link.exists():
            self._loaded[link] = _load(link)
        elif link not in self._loaded:
            lowered = lower()
            path = self.folder / _digest([lowered.as_text(), str(lowered.out_tree), setting])
            self._loaded[link] = _load(path) if path.exists() else _compile(lowered, path)
            with contextlib.suppress(FileExistsError):
                link.symlink_to(path)
        return self._loaded[link]

    def forget(self):
        self._loaded.clear()


def _digest(description):
    return hashlib.sha256(repr(description).encode()).hexdigest()


def _compile(lowered, path):
    events = []

    def note(event, **details):
        events.append(event)

    jax.monitoring.register_event_listener(note)
    try:
        compiled = lowered.compile(_OWN_CACHE_KEY)
    finally:
        jax.monitoring.unregister_event_listener(note)
    asked, found = (f"/jax/compilation_cache/{name}" in events for name in _CACHE_EVENTS)
    if found or not asked:  # It came from JAX's folder, or from its memory.
        return compiled  # XLA would save one that it has loaded without its machine code.
    if not jax.tree.leaves(compiled.output_shardings):
        return compiled
    sharding = jax.tree.leaves(compiled.output_shardings)[0]
    devices = sharding.mesh.devices.flat if hasattr(sharding, "mesh") else sharding.device_set
    parts = serialize_executable.serialize(compiled), [device.id for device in devices]
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_bytes(pickle.dumps(parts))
    draft.rename(path)
    return compiled


def _load(path):
    parts, ids = pickle.loads(path.read_bytes())
    devices = {device.id: device for device in jax.devices()}
    own = [devices[i] for i in ids]
    return serialize_executable.deserialize_and_load(*parts, execution_devices=own)


@functools.cache
def _kind(aval, sharding):
    """Shardings that are spelt differently, and put each part in the same place, are one kind."""
    parts = sharding.devices_indices_map(aval.shape) if sharding else {}
    places = [
        (device.id, [part.indices(size) for part, size in zip(index, aval.shape, strict=True)])
        for device, index in parts.items()
    ]
    return repr((aval.shape, aval.dtype, aval.weak_type, places))


class SharedProgram:
    """Stands in for `jax.jit(function, **options)`."""

    def __init__(self, store, function, **options):
        self.__wrapped__, self._store, self._options = function, store, options
        self._jitted, self._programs = _jit(function, **options), {}

    def __getattr__(self, name):
        return getattr(self._jitted, name)

    def _cache_size(self):
        return len(self._programs)

    def __call__(self, *args, **keywords):
        leaves, structure = jax.tree.flatten(args)
        if keywords or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return self._jitted(*args, **keywords)
        kinds = tuple(_kind(jax.typeof(leaf), getattr(leaf, "sharding", None)) for leaf in leaves)
        if (structure, kinds) not in self._programs:
            self._programs[structure, kinds] = self._find(args, structure, kinds)
        return self._programs[structure, kinds](*args)

    def _find(self, args, structure, kinds):
        if self._store.code_is_patched():
            return self._jitted
        flags = {k: v for k, v in jax.config.values.items() if k not in _CHOICE_OF_DEVICES}
        process = jax.process_index(), jax.process_count(), str(sorted(flags.items()))
        try:
            setting = describe([self._options, str(structure), kinds, process])
            state = describe(self.__wrapped__), setting
        except (TypeError, ValueError, RuntimeError):  # As for a lock, or an array that is gone.
            return self._jitted
        return self._store.get(state, lambda: self._jitted.lower(*args), setting)


@contextlib.contextmanager
def sharing(store):
    def jit(function, **options):
        is_ours = getattr(function, "__module__", "").startswith("jaxrm.")
        if is_ours and not any(option.startswith("static_") for option in options):
            return SharedProgram(store, function, **options)
        return _jit(function, **options)

    def eval_shape(function, *args, **options):
        plain = function._jitted if isinstance(function, SharedProgram) else function
        return _eval_shape(plain, *args, **options)

    def shared_checksums(arrays, *static):
        return SharedProgram(store, lambda arrays: checkpoint._checksums(arrays, *static))(arrays)

    hook = functools.partial(_share_in_child, store.folder)
    with (
        mock.patch.object(Children, "first_hooks", (hook,)),
        mock.patch.multiple(jax, jit=jit, eval_shape=eval_shape),
        mock.patch.object(checkpoint, "_summing", lambda mesh: shared_checksums),
        mock.patch.object(BackgroundCompiler, "start"),  # It would trace every program anew.
    ):
        yield


_for_good = contextlib.ExitStack()


def _share_in_child(folder, index):
    _for_good.enter_context(sharing(Store(folder)))
