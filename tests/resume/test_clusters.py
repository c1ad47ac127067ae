"""Caches, file systems and topologies that one machine doesn't have."""

import dataclasses
import errno
import fcntl
import itertools
import os
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
from local_runs.processes import Children, Topology, train, train_commands

import jaxrm
from jaxrm.parallel import runtime
from jaxrm.parallel.sharding import MeshShape
from tests.resume import clusters, hooks, states


@pytest.mark.slow
def test_a_first_run_of_two_pods_with_their_own_homes_on_nfs(settings, run, unbroken, tmp_path):
    settings |= {"data.cache_dir": tmp_path / "tokens"}
    commands = [flags[:-1] for flags in train_commands(settings, Topology("fsdp=4", 4, 2))]
    assert not any("--hosts.index" in flag for flag in commands[1])
    cluster = [
        partial(hooks.environment, {"JOB_COMPLETION_INDEX": "{index}"}),
        partial(clusters.own_home, tmp_path),
        partial(clusters.nfs, run.path),
        clusters.ring_of_chips,
        clusters.dated_template,
    ]
    with Children(commands, tmp_path / "logs", cluster) as pods:
        endings = pods.wait()
    assert [ending.status for ending in endings] == [0, 0], endings
    states.assert_same_end(run, unbroken)
    assert not [*tmp_path.glob("cache-used-*"), *tmp_path.glob("home-*/jaxrm/programs")]


@pytest.mark.parametrize(
    ("processes", "platform", "used"), [(2, "gpu", False), (2, "tpu", True), (1, "gpu", True)]
)
def test_a_named_cache_is_left_out_only_where_it_could_hang(processes, platform, used, caplog):
    from jax._src.compilation_cache import is_cache_used, reset_cache

    client = jax.devices()[0].client
    assert is_cache_used(client)
    try:
        with (
            mock.patch.object(jax, "process_count", return_value=processes),
            mock.patch.object(jax, "default_backend", return_value=platform),
        ):
            runtime.start("auto", None)
        assert is_cache_used(client) == used == ("compile cache" not in caplog.text)
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
        reset_cache()


def test_a_host_without_locks_stops_both_at_the_start(settings, run):
    for ending in train(settings, Topology("fsdp=2", 2, 2), partial(clusters.no_record_locks, 1)):
        assert ending.status == 2 and "can't lock files (No locks" in ending.err, ending
    assert not run.read_metrics()


def test_without_flock_a_run_is_refused_and_leaves_nothing(config, run, monkeypatch):
    """As on Lustre without that mount option."""
    refuse = mock.Mock(side_effect=OSError(errno.ENOSYS, os.strerror(errno.ENOSYS)))
    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(jaxrm.UserError, match="can't lock files"):
        jaxrm.train(config)
    assert not list(run.path.parent.iterdir())


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    process_index: int
    coords: tuple[int, int, int]
    slice_index: int
    device_kind: str
    platform: str = "tpu"
    core_on_chip: int = 0


def pod(kind, extent, slices=1):
    """Each host has a square of four chips."""
    places = itertools.product(range(slices), *map(range, extent[::-1]))
    hosts = {}
    return [
        Chip(i, hosts.setdefault((s, z, y // 2, x // 2), len(hosts)), (x, y, z), s, kind)
        for i, (s, z, y, x) in enumerate(places)
    ]


def hops(ring, extent):
    """From each chip to the next, on a torus."""
    coords = np.array([chip.coords for chip in ring])
    distance = np.abs(coords - np.roll(coords, 1, 0))
    return np.minimum(distance, extent - distance).sum(1)


def test_the_busy_axes_of_a_tpu_mesh_are_rings_of_neighbours():
    extent = (4, 4, 4)
    mesh = MeshShape(4, 4, 4).arrange(pod("TPU v4", extent)[::-1]).squeeze()
    assert len(set(mesh.flat)) == 64
    for axis in range(3):
        for ring in np.moveaxis(mesh, axis, -1).reshape(-1, 4):
            assert (hops(ring, extent) == 1).all()


def test_a_tpu_mesh_may_split_an_axis_of_the_torus():
    chips = pod("TPU v5 lite", (8, 8, 1))
    assert set(MeshShape(2, 16, 2).arrange(chips).flat) == set(chips)


@pytest.mark.parametrize(
    ("shape", "spanning"),
    [(MeshShape(8, 4), [0]), (MeshShape(2, 8, 2), [0, 1]), (MeshShape(fsdp=32), [1])],
)
def test_dp_spans_slices_before_any_other_axis(shape, spanning):
    mesh = shape.arrange(pod("TPU v4", (2, 2, 2), slices=4))
    assert mesh.shape == (shape.dp, shape.fsdp, 1, shape.tp) and len(set(mesh.flat)) == 32
    slices = np.vectorize(lambda chip: chip.slice_index)(mesh)
    assert [axis for axis in range(4) if np.diff(slices, axis=axis).any()] == spanning
