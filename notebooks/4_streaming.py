# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # New data, streaming and forgetting
#
# A wind turbine logs its power against the wind speed. Each night the day's rows become a module
# and are thrown away. We keep a power curve of the last seven days.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import gpflow_modular as gm

rng = np.random.default_rng(0)


def readings(low, high, rows=144, efficiency=1.0):
    wind = rng.uniform(low, high, rows)
    power = efficiency * 2 / (1 + np.exp(-0.6 * (wind - 9))) + rng.normal(0, 0.08, rows)
    return pd.DataFrame({"wind (m/s)": wind}), pd.Series(power, name="power (MW)")


def module_of(day):
    lull = rng.uniform(1, 6)
    iced = day == 9
    return gm.fit_module(readings(lull, lull + 7, efficiency=0.8 if iced else 1), name=f"day {day}")


# %% [markdown]
# `add` and `remove` each return a new meta-GP, solved again at the present kernel. `fit` then
# refreshes the kernel and the inducing points.

# %%
week = gm.MetaGP([module_of(day) for day in range(1, 8)]).fit()
for day in range(8, 13):
    week = week.add(module_of(day)).remove(f"day {day - 7}").fit()

# %% [markdown]
# The blades were iced on day 9. The report sees that from the modules alone, and we can take that
# day out again.

# %%
report = week.report()
for name in report.index[report["flagged"]]:
    week = week.remove(name)
report

# %% [markdown]
# Today brings the first gale, and only 20 rows so far: too few for a module of their own.
# `fit(data)` sets the posterior to the modules plus these rows. Call it again with all of today's
# rows as more arrive; nothing is counted twice.

# %%
gale = readings(13, 20, rows=20)
before = week.fit().predict([18.0])
after = week.fit(gale).predict([18.0])
pd.concat([before, after]).set_axis(["before", "after"])

# %%
_, (left, right) = plt.subplots(1, 2, figsize=(11, 3.4), width_ratios=[1, 2], layout="constrained")
gm.plotting.plot_report(report, ax=left).set_title("The iced day stands out")
right.plot(*gale, "k.", label="today's rows")
gm.plotting.plot_fit(week, [1, 20], ax=right).set_title("Six days of modules, and today's rows")
plt.show()
