# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Mixed-type outputs, and transfer between them
#
# Three teams survey one river. One measures oxygen, one counts mayflies, and one notes whether
# there are algae. The mayfly team could not reach the gorge, from 12 to 20 km.

# %%
import gpflow
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import gpflow_modular as gm

rng = np.random.default_rng(0)


def health(km):
    return np.sin(0.6 * km) + 0.5 * np.cos(0.23 * km)


def mayflies(km):
    return np.exp(1.5 + 0.7 * health(km))


a, b, c = (pd.Series(rng.uniform(0, 30, 300), name="km") for _ in range(3))
b = b[~b.between(12, 20)]

# %% [markdown]
# Each team fits its own module, with the likelihood that suits it, and names its output.

# %%
oxygen = gm.fit_module((a, rng.normal(8 + health(a), 0.3)), name="oxygen alone", output="oxygen")
counts = gm.fit_module(
    (b, rng.poisson(mayflies(b))),
    likelihood=gpflow.likelihoods.Poisson(),
    name="counts alone",
    output="mayflies",
)
algae = gm.fit_module(
    (c, rng.logistic(size=len(c)) > 2 * health(c)),
    likelihood=gm.likelihoods.Bernoulli(),
    name="algae alone",
    output="algae",
)

# %% [markdown]
# Modules with different output names make a multi-output meta-GP. `fit` learns how the outputs
# move together, and each is predicted on its own scale.

# %%
meta = gm.MetaGP([oxygen, counts, algae]).fit()
meta.predict([13.0, 18.0]).T

# %% [markdown]
# Oxygen and algae were observed in the gorge, so they fill the gap in the counts.

# %%
gorge = np.linspace(12, 20, 100)
errors = {
    name: gm.metrics.rmse(mayflies(gorge), model.predict(gorge)["mayflies_mean"])
    for name, model in {"alone": counts, "together": meta}.items()
}
errors

# %%
_, (left, right) = plt.subplots(
    1, 2, figsize=(11, 3.4), width_ratios=[2.4, 1], layout="constrained"
)
km = np.linspace(0, 30, 300)
left.plot(km, mayflies(km), "--", color="C3", label="true mean")
left.vlines([12, 20], 0, 1, "0.4", ":", transform=left.get_xaxis_transform(), label="gorge")
gm.plotting.plot_fit(meta, km, output="mayflies", ax=left).set_title("The gap is filled")
gm.plotting.plot_correlation(meta, ax=right).set_title("What the outputs share")
plt.show()
