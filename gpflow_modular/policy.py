"""Every default and tunable constant, with its reason.

`benchmarks/heuristics.py` takes each heuristic out in turn, and docs/architecture.md has what each
gains. Not here: guards against rounding, such as 1e-12, and the shapes of starting values, which
stand beside their formula; and the limits of a file, which are part of `files/schema.py`.
"""

import numpy as np

from .aliases import Array

# ---- Searches

# The most steps of one search: for a part of `fit_modules`, and by default for a model's `fit`.
PART_STEPS = 300
MODEL_STEPS = 1000
# A search has levelled off when it gained little over a third as many steps as it has parameters,
# within these limits. Long, curved valleys have slow stretches.
PATIENCE = 2, 10
# A search that another one follows stops sooner, as do the hyperparameters of a part or of
# the deviations.
BRIEF_PATIENCE = 2, 4
# `q` is solved this much more tightly than the hyperparameters, whose gradient assumes its best.
INNER_TIGHTER = 10
# The most natural-gradient steps of that solve.
INNER_STEPS = 200
# How much looser a search is that another one follows, or that moves inducing points.
ROUGH_SLACK = 10
DEVIATION_SLACK = 5
# A sample's own optimum is several nats from that of all rows, so it is not chased.
SAMPLE_SLACK = 5
# A vast part is then polished on one in so many of its rows, to within so many nats, for at most so
# many steps. That adds up to half to its time.
POLISH_SHARE, POLISH_NATS, POLISH_STEPS = 100, 0.3, 30
# Shared hyperparameters are searched as tightly as those of a part with this share of all rows.
SHARED_ROWS = 0.1


def part_tolerance(rows: Array) -> Array:
    """The gain in nats below which a part's search stops: at most 0.0002 a row."""
    return 0.01 + 2e-4 * rows * np.minimum(rows / 2000, 1)


def model_tolerance(observations: int, inducing: int, rows: int) -> float:
    """Small problems are solved tightly. On large ones the last nat is dear and changes nothing."""
    tolerance = 1e-3 + 1e-4 * observations * min(observations / 5000, 1) + (inducing / 1500) ** 2
    return tolerance + 5e-6 * rows * min(rows / 1e6, 1)


def deviation_tolerance(points: int) -> float:
    """The same for the deviations, by the points of the sites that they are learned on."""
    return 0.005 + 1e-4 * points


def part_sample_rows(inducing: int) -> int:
    """The rows that a part's hyperparameters are learned on. Its site is made from all rows."""
    return max(2048, BLOCK_ENTRIES // 2 // inducing, 16 * inducing)


def model_sample_rows(inducing: int) -> int:
    """A model finds most of the way on so many rows, at a fraction of the cost of each step."""
    return max(3000, 24 * inducing)


# ---- Starting values and weak priors

# The noise that a fit starts from, and the least that it may end at, as shares of the variance.
STARTING_NOISE = 0.4
NOISE_FLOOR = 1e-6
# Constant targets have no scale but their size, so this share of its square is their variance.
CONSTANT_SPREAD = 1e-4
# The share of a sum's variance that a `White` term starts with, beside its fellows' 1.
WHITE_SHARE = 0.1
# For a kernel that was given, further lengthscales in input sds, as its terms may see few inputs.
FURTHER_SCALES = 0.3, 0.1
# A kernel is all but a straight line at this many input sds.
STRAIGHT_SCALE = 6.0
# Where a given kernel meets resistance, as multiples of the usual lengthscale and variance. Few
# points make the bound favour a kernel that ignores an input, and the site would lose it for good.
LONGEST_SCALE, WEAKEST_VARIANCE = 3.0, 0.02
# From this many inputs, one start leaves out those that tell nothing alone, of which so many may be
# expected to pass for telling.
MANY_INPUTS, FALSE_FINDS = 16, 0.2
# The prior variances of a linear model's standardised slope, over the noise's. 0 is the constant.
SLOPE_VARIANCES = np.array([0, *np.logspace(-4, 8, 25)])
# A periodogram's frequencies for each cycle over the inputs' range, and its most rows and cycles.
PERIOD_OVERSAMPLING, PERIOD_ROWS, PERIOD_CYCLES = 6, 1024, 512
# What a seasonal kernel expects. Its trend bends about once in the span, which is 3.5 input sds.
# A cycle keeps its shape for this many periods, or input sds if those are longer, and has a few
# harmonics. The local part is the smaller, so that what repeats is put down to the cycles.
TREND_SDS, DRIFT_SCALE, CYCLE_WIDTH, LOCAL_SHARE = 4.0, 10.0, 1.0, 0.1
# Each of these is uncertain by this many e-folds.
SEASONAL_WIDTH = 1.5


def usual_scale(inputs: int) -> float:
    """Distances grow as the root of the inputs, and rows that are all far apart teach nothing."""
    return max(0.75 * inputs**0.5, 1.0) if inputs > 2 else 1.0


def scales_to_try(inducing: int, inputs: int) -> list[float]:
    """Starting lengthscales, in input sds: down to the finest that the inducing points resolve."""
    finest = 4 * inducing ** (-1 / inputs)
    if finest > 0.7:
        return [max(float(np.clip(1.5 * finest, 1, 2)), usual_scale(inputs))]
    return [1.0, finest**0.5, finest] if finest < 0.3 else [1.0, finest]


# ---- Tables

# The most levels of one column. Each is an input of the kernel.
MOST_LEVELS = 100
# A text column with more labels than this is no category if they are numbers, or if they are this
# share of its rows.
FEW_LABELS, DISTINCT_SHARE = 8, 0.8

# On a study's table the shared function has a slope on each input, with this prior sd for an input
# sd, in sds of one row's evidence. It is broad and held, as a learned one would shrink effects.
# A site's trait is judged on the sites and not on the rows, so its prior must be broader still.
SLOPE_SD, TRAIT_SLOPE_SD = 0.4, 2.0
# The prior median of the variance beside those slopes, as a share of the function's, and its sd in
# e-folds. Most such effects are nearly straight.
CURVED_SHARE, CURVED_WIDTH = 0.1, 2.0
# A default site of such a table interpolates as if its kernel had a linear part of this many times
# its variance. It then holds linear effects all but exactly, which few points would blur.
LINEAR_WEIGHT = 10
# Its weights are then its kernel's own only where they miss little, so a meta-GP follows them up to
# an error of this share of the noise.
LINEAR_MISSED = 0.125

# ---- A default module

# The rows of a part of `partition`. Smaller ones are quicker and follow local changes; larger ones
# have fewer borders.
PART_ROWS = 400
# It cuts a category of so many further levels as readily as a number's whole range.
LEVELS_AN_SD = 12
# Points a root of the rows, and the most points: a step costs the rows times their square.
POINTS_A_ROOT, MOST_PART_INDUCING = 4, 256
# A Matérn kernel pays only with more than this many points an input to represent it.
MATERN_POINTS = 8
# k-means steps, and the fewest rows of a centre, which would else all but publish them.
LLOYD_STEPS, LEAST_MEMBERS = 8, 3
# Points are optimised, for this many steps, where what they miss costs this many nats a row.
PART_INDUCING_STEPS, MISSING_COST_A_ROW = 20, 0.003
# No bound is tight. Below a linear model's evidence by less than these nats, and nats a row, a GP
# still predicts better.
LOSS, LOSS_A_ROW = 5, 0.05
# From this many rows, the signal that the points miss is taken off the predicted noise. Fewer tend
# to understate it.
CALIBRATED_ROWS = 50
# Where rows are not secret: so many distinct ones get a point each, and points that miss much are
# multiplied by this, up to this many.
MOST_EXACT_ROWS = 256
OPEN_GROWTH, MOST_OPEN_INDUCING = 4, 512
# A smoother kernel is surer of itself between rows, so it must win by this many nats.
SMOOTHER_GAIN = 5.0

# ---- Sites

# The rough kernel's share of the variance in a site's interpolation weights.
ROUGHNESS = 1e-6
# The least curvature of a row or a direction, relative to the prior's precision.
LEAST_CURVATURE = 1e-6
# A point with this share of its site's mean precision counts as half reached by the rows.
REACHED_SHARE = 1 / 20
# A module that does not know its rows is weighed as a typical one of its size.
ROWS_A_POINT = 10
# The nats a row by which a frozen model's bound may fall short of its best, and count as converged.
SHORTFALL_A_ROW = 1e-3
# The share by which stock Gamma shapes may differ where no shift of the function makes up for it.
ALIKE_SHAPES = 0.1


def echo_pairs(rows: Array) -> Array:
    """How many pairs of neighbouring rows the correlation of residuals is measured on."""
    return np.minimum(np.minimum(rows, 16 + rows // 16), 128)


# ---- The guard. docs/privacy.md gives each rule, so these are promises and not tuning.

# What this many rows have in common is a fact about a group, and is not hidden.
LEAST_ROWS = 5
# Past this leverage a row's target can be read. A reader can guess a far row's input, and the
# prediction there holds its leverage's share of its target.
MOST_LEVERAGE, MOST_FAR_LEVERAGE = 0.9, 0.5
# The share of a sum over the targets that one row may hold.
MOST_SHARE = 0.9
# "On a row" is within this share of each column's range.
ON_ROW = 1e-6
# The others' sds from their mean at which a target stands out, and at which it is past any tail.
# Counts, amounts and heavy tails are skewed by nature, so their largest must be further out.
OUTLYING_SDS, WILD_SDS, SKEWED_SDS = 5, 100, 20
# One to four values are far off if their gap to the rest is this many sds, or times its range.
FAR_SDS, FAR_RANGES = np.array([4, 5, 5, 5]), 10
# A point leads to a row if it is so near that one point in a thousand would be by chance, and at
# most this share of the way to its fifth nearest row. Each point is held against so many decoys.
HIT_CHANCE, HIT_SHARE, DECOYS = 1e-3, 0.4, 8
# Rounds of dropping inducing points, before the rows that still stand out are withheld.
DROP_ROUNDS = 4
# The leverage of rows that lie apart: an input sd from the rest, and this many of the usual gaps.
# So many of the outermost rows are looked at.
APART_LEVERAGE, APART_GAPS, APART_PROBES = 0.4, 8, 8
# A row with this much leverage in a linear model has a direction of the inputs to itself.
OWN_DIRECTION = 0.98
# The share of a part's rows, beyond two, that may be withheld for their far values.
MOST_WITHHELD = 0.05

# ---- Private modules. The guarantee holds whatever these are. The first seven fix what a file's
# sums mean, so a change to them is a change of the format.

# The sizes of the constant, of a category's contrasts and of the target, beside the slopes' 1.
CONSTANT_SIZE, CONTRAST_SIZE, TARGET_SIZE = 0.3, 0.8, 0.5
# The number of curved features, their size at degree 1, and the power by which that falls. Those in
# two columns have this share of it, over the number of columns.
CURVES, CURVE_SIZE, CURVE_DECAY, INTERACTION = 40, 1.3, 1.3, 0.5
# The most slopes, contrasts and marks. The noise is drawn for each pair of features.
MOST_PRIVATE_FEATURES = 400
# A larger ε gets this one's noise, of a tenth of a row. OpenDP's accounting overflows beyond it.
MOST_EPSILON = 100.0
# The sds of noise above which a count is believed, and above which a feature is worth its noise.
CLEAR_SUM, CLEAR_FEATURE = 3.0, 2.0
# The least strength of a direction, in units of the noise times the root of the features.
NOISE_EDGE = 0.8
# What a row's own scatter typically adds to the variance of a sum.
SAMPLING_NOISE = 1e-3
# The error of a site that is all noise, in half ranges of the target: it then tells nothing.
UNHEARD_SD = 100.0
# The points that carry a private site: for each feature, and the fewest and the most.
POINTS_A_FEATURE, PRIVATE_POINTS = 4, (32, 512)
# So many of them are drawn with this multiple of the variance, to reach the rows in the tails, and
# start with this much of the others' weight. Without them, curves are lost on skewed inputs.
WIDE_SHARE, WIDE_VARIANCE, WIDE_WEIGHT = 0.25, 4, 0.2
# A direction that the points see this weakly, beside the noise, is not read off them.
FAINT_SHARE = 0.01
# The lengthscales that its kernel starts from, in input sds, and a broad prior on log odds.
PRIVATE_SCALE, LOG_ODDS_SD = 3.0, 10.0

# ---- Weighing a meta-GP's sites

# Standard errors by which an echo must differ from 0, or two answers from each other.
SIGNIFICANT = 3.0
# The sites whose pooled noise level is a site's prior.
LEVEL_NEIGHBOURS = 64
# How closely levels may follow that prior, as degrees of freedom. The sites choose among these.
LEVEL_FREEDOMS = 4.0 ** np.arange(1, 8.5, 0.5)
# The prior density, by log level, of a site that is unlike its neighbours: 5% over 30 e-folds.
UNLIKE_DENSITY = 0.05 / 30
# Ties in the targets make small residuals far likelier than noise does, so a level below this
# share of the neighbours' is no further proof of a better instrument.
TIED_LEVEL = 0.01
# Moved points fit noise as if their coordinates were parameters, among this many more rows than the
# site has. Its residuals still count for this share of the noise that it was weighed by.
SPARE_ROWS, LEAST_RESIDUAL = 50, 0.1
# The most of a site's noise that is put down to signal which its points do not resolve.
MOST_BLUR = 0.9
# A site is coarse if it takes this share of the function's variance for noise.
COARSE_SHARE = 0.1
# The share by which noise levels may differ and still be one number, at a cost of 0.001 nats a row.
ALIKE_NOISE = 0.1
# The size of the table from which a meta-GP without deviations reads the noise near a row.
MOST_PATCHES = 128

# ---- Deviations

# The prior medians of a `Spread`: the offsets' share of the function's variance, and the factors
# on a module's own kernel. Each is uncertain by this many e-folds, and each stretch by one.
SPREAD_MEDIANS, SPREAD_WIDTH = (0.01, 0.1, 0.1), 3.0
# In a study, sites usually differ in level and seldom in their effects. The offsets' median is high
# on purpose, as the likeliest spread of a few sites is too small.
STUDY_SPREAD_MEDIANS = 3.0, 0.001, 0.001
# The shared function's inducing points while it is learned. The sites hold the finer detail.
SHARED_INDUCING = 128
# There are few hyperparameters, so they are learned on sites with this many points in all, taken
# in clusters, in which the sites can be compared with their neighbours.
SAMPLE_POINTS, SAMPLE_CLUSTER = 4096, 4
# Nats, and nats a row, that the deviations must gain to be worth their time.
LEAST_GAIN, LEAST_GAIN_A_ROW = 5.0, 0.001
# Where `Z*` misses more nats a row than this, the paper's bound would bend the kernel to hide that.
MOST_MISSED_A_ROW = 0.2
# Deviations of this share of a module's variance hold its detail. One kernel for all is then
# climbed from as well, if it starts within these nats a row.
TOOK_DETAIL, WITHIN_REACH_A_ROW = 0.3, 0.01
# For that search the deviations start this many times smaller than usual.
SHRUNK_SPREAD = 30
# One very noisy site blurs all the others while they count by rows. What was learned then is
# learned again if the typical site turns out this many times as precise.
SHARPER = 4
# A module's own interpolation lapses where its error is this many times what it is at the rows.
# It is a better guide than the meta-GP's kernel once the signal is this many times the noise.
REACH, CLEAR_SIGNAL = 4, 2
# In a gap no site has support, and their shares are then those of their points.
LEAST_SUPPORT = 0.01

# ---- Which modules a row comes from

# The points that are looked at.
NEAREST = 16
# A point's weight falls as this power of 1 + (distance / spacing)². Softer weights reach into
# modules that do not know the place, and cost up to 0.1 nats a row on rough maps.
SHARPNESS = 6
# Past this many spacings from every point, a row is ever less likely to be any module's.
NEAR_SPACINGS = 2.0
# From so many overlapping modules to so many, the few that are looked at come to be a chance pick.
CROWD = 8, 20
# A module with a smaller share is not consulted, which saves a third of the work on a map.
LEAST_SHARE = 0.005
# A point that stands for less than this, beside its module's average one, is far from the rows.
LEAST_MASS = 1e-3

# ---- A meta-GP's default inducing points

# The modules' points that they are picked from.
MOST_CANDIDATES = 3072
# They are chosen for somewhat shorter lengthscales, so that they do not hold the search back. Those
# of a group in `merge` are not searched on, but must interpolate for any later kernel.
HEADROOM, GROUP_HEADROOM = 0.8, 0.5
# A group whose sites stay apart needs inducing points only to predict by itself.
GROUP_INDUCING = 32
# A point's precision counts within these multiples of its site's typical one.
PRECISION_RANGE = 0.3, 3
# No default lengthscale is finer than what this share of the sites resolve: their points' spacing,
# or this much of their own lengthscale if that is less.
RESOLVING_SITES, RESOLVED_SCALE = 0.25, 0.85
# A first rough search takes this share of the cap.
FIRST_INDUCING_SHARE = 0.5
# The nats a row that they may miss of an added module, beyond this multiple of the rest's.
ADDED_MISSED_A_ROW, ADDED_MISSED_RATIO = 0.01, 3
# So few new rows would not pass the guard on any usual `Z*`, so each may be one of its points.
FEW_NEW_ROWS = 40


def most_meta_inducing(latents: int) -> int:
    """The means of all latents are solved for at once, at the cube of their joint size."""
    return min(512, max(1536 // latents, 32))


def unexplained_nats(rows: int) -> float:
    """Points are picked until what they leave unexplained costs the bound less than this."""
    return 0.02 + 1e-5 * rows


def steps_to_move(inducing: int, points: int) -> int:
    """Points that were placed well gain most in their first steps, so these have a budget.

    :param inducing: those of all latents; `points` are those of the sites that each step visits.
    """
    return int(np.clip(5e8 / (points * inducing**2), 30, 100))


# ---- Several outputs

# The latents beside its own that a function draws on, where there are more to choose from. Each
# must explain this share of it.
MOST_SHARED, LEAST_SHARED_GAIN = 3, 0.05

# ---- Predictions

# Quadrature nodes along each function for an interval: with one function, and with more.
INTERVAL_NODES = 40, 12
# Quasi-random draws for the interval of a probability that has no closed form.
INTERVAL_DRAWS = 2048
# The variance of a count's peak, over the prior's. Above this GPflow's grid holds, and is kept.
NARROW_PEAK = 1 / 3
# Noise below this, in sds of `f`, falls between an interval's nodes, which are 0.5 apart.
NARROW_NOISE = 0.4
# Such a row gets this many cells around each end of its interval, out to this many sds of noise.
END_CELLS, END_REACH = 20, 10.0
# Guesses at a count's quantile. Nearly all rows need fewer, and the rest are then bisected.
COUNT_GUESSES = 8
# A negative binomial's dispersion: a start of 30% scatter, and a floor that adds a thousandth to
# the variance of a count of 1e5.
START_DISPERSION, LEAST_DISPERSION = 0.1, 1e-8
# A binomial starts at least this far from a share of 0 or 1, whose log odds are infinite.
LEAST_START_SHARE = 1e-6

# ---- The report

# The rows on which an effect's small remainder is worked out, and those of a whole plot.
EFFECT_ROWS, PLOTTED_EFFECT_ROWS = 512, 1 << 15
# The chance that a clean set of modules raises any flag, and the most that are set aside in turn.
FALSE_ALARMS, MOST_SET_ASIDE = 0.01, 5
# How far sound sites' gains and log sds differ, beyond what the others show: a few cannot tell it.
ORDINARY_GAIN, ORDINARY_LOG_SD = 0.25, 0.6
# A site in the wrong units would excuse itself by its own kernel, so that counts up to this
# multiple of the median site's variance.
MOST_OWN_VARIANCE = 3

# ---- Sizes of work. These change time and memory only.

# Entries of a kernel matrix that are worked on at a time: about what a core's cache holds. For a
# batch of small problems the cost of each call counts for more.
BLOCK_ENTRIES = 1 << 17
BATCH_ENTRIES = 4 * BLOCK_ENTRIES
# Smaller blocks would save no memory to speak of, and cost a call each.
LEAST_BLOCK_ROWS = 512
# Kernel entries kept between passes. Past this, they are computed again, so memory stays flat.
KEPT_ENTRIES = 1 << 23
# So few rows are predicted at once, as BLAS keeps to one thread for them anyway.
HANDFUL = 32
# Rows that go through a likelihood's quadrature or one site, or have levels encoded, at a time.
QUADRATURE_ROWS, SITE_ROWS, ENCODED_ROWS = 4096, 256, 2048
# TensorFlow takes up to so many blocks of rows whole. Under deviations its chunks are long, as each
# conditions its sites afresh.
WHOLE_CHUNKS, DEVIATING_CHUNK_ROWS = 8, 8192
# Enough jobs to keep an executor's workers busy, each small enough to send.
JOBS, ROWS_A_JOB = 16, 200_000
# The rows of a triangular factor that are multiplied at a time. Fewer would slow each product.
STRIP_ROWS = 64
