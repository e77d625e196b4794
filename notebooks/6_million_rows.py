# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # A million rows, the pyramid and Dask
#
# A survey measured the height of a landscape at a million points, stored as 256 tiles. No process
# needs to hold them all: each tile is read and fitted on a worker, and only its module comes back.

# %%
import dask
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from dask.distributed import Client, LocalCluster

import gpflow_modular as gm


def terrain(east, north):
    ridges = 60 * np.sin(0.5 * east + np.sin(0.3 * north)) * np.cos(0.4 * north)
    return 300 + ridges + 8 * east - 5 * north


def read_tile(column, row, rows=4000):
    """Stands in for reading one file."""
    rng = np.random.default_rng([column, row])
    X = pd.DataFrame({"east": column + rng.random(rows), "north": row + rng.random(rows)})
    return X, (terrain(X["east"], X["north"]) + rng.normal(0, 20, rows)).rename("height")


tiles = {f"{i},{j}": dask.delayed(read_tile)(i, j) for i in range(16) for j in range(16)}

# %% [markdown]
# The tiles are pieces of one landscape, so they share their hyperparameters, and each is smooth
# enough for a few inducing points. `merge` then builds a pyramid: it merges neighbours 64 at a
# time, freezes each result, and merges those.
#
# This cluster is two threads on this machine. For a real one, pass its address to `Client`. Without
# `executor`, the same calls take plain `(X, y)` parts and use the local cores.

# %%
cluster = LocalCluster(
    n_workers=2,
    threads_per_worker=1,
    processes=False,
    host="tcp://127.0.0.1",
    dashboard_address=None,
)
with cluster, Client(cluster) as client:
    modules = gm.fit_modules(tiles, executor=client, num_inducing=8, hyperparameters="shared")
    meta = gm.merge(modules, fan_in=64, executor=client)
meta

# %% [markdown]
# The result is one small sparse GP, whose cost to predict does not depend on the number of rows.
# Each reading was off by about 20 m; the map is off by:

# %%
points = np.random.default_rng(0).uniform(0, 16, (5000, 2))
error = gm.metrics.rmse(meta, (points, terrain(*points.T)))
error

# %%
_, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
corners = [[0, 0], [16, 16]]
gm.plotting.plot_map(modules[136], corners, ax=left).set_title("Height (m), from one tile's module")
left.add_patch(plt.Rectangle((8, 8), 1, 1, fill=False, color="white"))
gm.plotting.plot_map(meta, corners, ax=right).set_title("Height (m), from all 256")
for ax in left, right:
    ax.set(xlabel="east (km)", ylabel="north (km)", xticks=range(0, 17, 4), yticks=range(0, 17, 4))
    ax.collections[0].set_clim(150, 500)  # one colour, one height
    ax.label_outer()
plt.show()
