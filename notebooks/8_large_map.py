# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # A large map
#
# Real terrain has far more detail than one sparse GP can hold. Split into regions, each module
# keeps its own, and the meta-GP joins them into one continuous map. The heights are Matplotlib's
# sample of the Jacksboro fault.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib import cbook

import gpflow_modular as gm

heights = cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"][:160, :160]
north, east = np.indices(heights.shape).reshape(2, -1)
X, y = pd.DataFrame({"east": east, "north": north}), pd.Series(heights.ravel(), name="height")

# %% [markdown]
# Pretend that a survey measured half of the cells, and none under a cloud.

# %%
cloud = np.hypot(east - 100, north - 60) < 12
measured = (np.random.default_rng(0).random(len(X)) < 0.5) & ~cloud

# %% [markdown]
# `partition` cuts the table into compact regions. `fit` finds that they deviate from any one smooth
# function, and keeps those deviations.

# %%
modules = gm.fit_modules(gm.partition((X[measured], y[measured])))
meta = gm.MetaGP(modules).fit()
meta

# %% [markdown]
# Score it on the cells that were not measured, beside the paper's model on as many points.

# %%
unseen = X[~measured], y[~measured]
plain = gm.MetaGP(modules, num_inducing=128, deviations=False).fit()
models = {"deviations": meta, "one sparse GP": plain}
errors = {name: gm.metrics.rmse(model, unseen) for name, model in models.items()}
table = meta.predict(X)
covered = y.between(table["height_lower"], table["height_upper"])[~measured].mean()
errors, covered

# %%
_, axes = plt.subplots(1, 3, figsize=(11, 3.7), sharey=True, layout="constrained")
panels = {
    "Measured height (m)": y.where(measured),
    "Predicted height (m)": table["height_mean"],
    "Its sd (m)": table["height_sd"],
}
for ax, (title, values) in zip(axes, panels.items()):
    style = {"cmap": "magma"} if "sd" in title else {"vmin": y.min(), "vmax": y.max()}
    plt.colorbar(ax.imshow(values.to_numpy().reshape(heights.shape), origin="lower", **style))
    ax.set(title=title, xlabel="east (cells)")
axes[0].set(ylabel="north (cells)")
plt.show()
