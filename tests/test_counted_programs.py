"""The check that stands in for the TPU's counts where its compiler cannot be installed."""

import jax
import jax.numpy as jnp

from benchmarks import counted


def fingerprint(name="pool", limit=1.0, cpu=jnp.sin, tpu=jnp.sin):
    def inner(x):
        return jax.lax.platform_dependent(x, cpu=cpu, default=tpu)

    inner.__name__ = name
    return counted.fingerprint([jax.jit(lambda x: jax.jit(inner)(x)).trace(jnp.ones(4))], limit)


def test_only_another_tpu_program_or_limit_is_a_change(tmp_path):
    now = {
        "renamed": fingerprint(name="other"),
        "on the CPU": fingerprint(cpu=jnp.cos),
        "on the TPU": fingerprint(tpu=jnp.cos),
        "limit": fingerprint(limit=2.0),
    }
    record, before = tmp_path / "counted.json", fingerprint()
    counted.write(dict.fromkeys(now, before), record)
    assert counted.not_counted(now | {"new": before}, record) == ["on the TPU", "limit", "new"]
