# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # From modules to a meta-GP
#
# Five sites each watch one stretch of a signal. None may share its rows, but each may share a
# model. Here are their rows:

# %%
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import gpflow_modular as gm


def signal(x):
    return np.sin(2 * x) + 0.6 * np.cos(5 * x) + 0.2 * x


rng = np.random.default_rng(0)
inputs = {f"site {k + 1}": rng.uniform(2 * k, 2 * k + 2, 200) for k in range(5)}
sites = {name: (x, signal(x) + rng.normal(0, 0.3, len(x))) for name, x in inputs.items()}

# %% [markdown]
# Each site fits a **module** and writes it to a file. Whoever has the files merges them into a
# **meta-GP**. There is no learning rate to choose, and nothing to standardise.

# %%
with tempfile.TemporaryDirectory() as folder:
    for name, data in sites.items():
        gm.fit_module(data, name=name).save(Path(folder, f"{name}.gpm"))

    modules = [gm.load(path) for path in sorted(Path(folder).glob("*.gpm"))]

meta = gm.MetaGP(modules).fit()
meta.predict([1.0, 5.0, 9.0])

# %% [markdown]
# A module only knows its own stretch. The meta-GP knows all five, about as well as a model that
# was given every row.

# %%
pooled = gm.fit_module(tuple(np.concatenate(part) for part in zip(*sites.values())))
grid = np.linspace(0, 10, 500)
models = {"site 1": modules[0], "meta-GP": meta, "pooled": pooled}
errors = {name: gm.metrics.rmse(model, (grid, signal(grid))) for name, model in models.items()}
errors

# %%
_, ax = plt.subplots(figsize=(9, 3.4), layout="constrained")
for x, y in sites.values():
    ax.plot(x, y, ".", color="0.55", markersize=2)
gm.plotting.plot_fit(meta, grid, ax=ax)
ax.set_title("One meta-GP from five modules; it never saw the rows")
plt.show()
