"""JAX's persistent cache of compiled programs, as `runtime.start` sets it up."""

import os
import subprocess
import sys

COMPILE = """
import jax
from jaxrm.parallel import runtime

runtime.start("auto", 1)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 1)(1)
"""


def test_the_cache_is_capped_and_an_old_uncapped_one_does_not_block_it(tmp_path):
    uncapped, programs = tmp_path / "jaxrm/compiled", tmp_path / "jaxrm/programs"
    uncapped.mkdir(parents=True)
    (uncapped / "jit_older-0-cache").touch()  # Without a cap, JAX writes no `-atime` beside it.
    programs.mkdir()
    (programs / "jit_old-0-atime").touch()
    old = programs / "jit_old-0-cache"
    old.touch()
    os.truncate(old, 1 << 30)

    env = {k: v for k, v in os.environ.items() if not k.startswith("JAX_COMPILATION_CACHE")}
    env["XDG_CACHE_HOME"] = str(tmp_path)
    subprocess.run([sys.executable, "-c", COMPILE], env=env, check=True)
    assert not old.exists() and list(programs.glob("*-cache"))
