"""Draw a noisy series with gaps, with its rolling mean, a band of deviations and two quantiles."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxpool

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="rolling.png")
output = parser.parse_args().output

rng, time = np.random.default_rng(0), np.arange(1500)
trend, noise = 3 * np.sin(time / 170), np.linspace(0.4, 1.6, len(time))
series = trend + noise * rng.standard_normal(len(time))
series[rng.random(len(time)) < 0.1] = series[400:430] = series[900:1020] = np.nan


@jax.jit
def summarise(series: jax.Array) -> jax.Array:
    window = {"window_shape": 61, "strides": 1, "padding": "SAME", "axes": 0}
    seen = ~jnp.isnan(series)
    mean, std = jaxpool.stats_pool(series, **window, mask=seen, correction=1)
    low, high = (jaxpool.quantile_pool(series, **window, mask=seen, q=q) for q in (0.05, 0.95))
    # As pandas's `min_periods` does, leave out the windows that saw too little.
    is_enough = jaxpool.sum_pool(seen, **window) >= 15
    return jnp.where(is_enough, jnp.stack([mean, std, low, high]), jnp.nan)


mean, std, low, high = np.asarray(summarise(series))
known = ~np.isnan(series + mean)
print(f"within one deviation: {np.mean((abs(series - mean) <= std)[known]):.0%}")
print(f"between the quantiles: {np.mean(((low <= series) & (series <= high))[known]):.0%}")

figure = Figure(figsize=(8, 3.3), layout="constrained")
axes = figure.subplots()
axes.plot(time, series, ".", color="0.6", markersize=2, label="series")
axes.plot(time, mean, color="C0", label="mean")
axes.fill_between(time, mean - std, mean + std, color="C0", alpha=0.25, lw=0, label="± deviation")
axes.plot(time, low, color="C1", linewidth=1, label="5% and 95% quantiles")
axes.plot(time, high, color="C1", linewidth=1)
axes.set(xlabel="step", title="Windows of 61 steps, over gaps", xmargin=0)
axes.legend(loc="lower left")
figure.savefig(output, dpi=100)
print(f"wrote {output}")
