"""A noise level or an exposure for each row weighs that row, and stays out of the module."""

import numpy as np
import pytest
from gpflow import likelihoods, models
from support import SHARED_Z, assert_same, grid_meta, matern, natural_steps, rows, shake

import gpflow_modular as gm

X, Y = rows(300)
LEVELS = np.random.default_rng(0).lognormal(0, 1.5, Y.shape)
COUNTS = 1.0 * np.random.default_rng(1).poisson(LEVELS * np.exp(np.sin(2 * X)))


def trained(likelihood, y):
    return natural_steps(models.SVGP(matern(), likelihood, SHARED_Z), (X, y), 15, 0.5), y


MODELS = {
    "variance": lambda: (
        models.SGPR((X, Y), matern(), SHARED_Z, likelihood=likelihoods.Gaussian(LEVELS)),
        Y,
    ),
    "scale": lambda: trained(likelihoods.Gaussian(scale=LEVELS**0.5), Y),
    "exposure": lambda: trained(likelihoods.Poisson(binsize=LEVELS), COUNTS),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_the_site_is_the_sources_and_the_file_has_no_rows_level(make, tmp_path):
    model, y = make()
    gm.freeze(model, (X, y)).save(tmp_path / "module.gpm", allow_disclosure=True)
    module = gm.load(tmp_path / "module.gpm")
    assert_same(module, model)
    assert_same(grid_meta([module]), model, atol=5e-3)
    bound = model.elbo((X, y)) if isinstance(model, models.SVGP) else model.elbo()
    assert module.elbo == pytest.approx(float(bound), rel=1e-5)
    assert module.predict(X[:3]).shape == (3, 4)
    content = (tmp_path / "module.gpm").read_bytes()
    for level in *LEVELS[:, 0], *LEVELS[:, 0] ** 0.5:
        assert level.tobytes()[2:] not in content and repr(level)[:12].encode() not in content


def test_a_vgp_with_scaled_targets_keeps_its_bound():
    model = shake(models.VGP((X[:30], Y[:30]), matern(), likelihoods.Gaussian(LEVELS[:30])))
    module = gm.freeze(model, y_scaler=(1, 5))
    assert module.elbo == pytest.approx(float(model.elbo()) - 30 * np.log(5), rel=1e-5)


def test_other_rows_are_refused():
    model = models.SVGP(matern(), likelihoods.Poisson(binsize=LEVELS), SHARED_Z)
    with pytest.raises(gm.DataError, match="each of 300 rows, and data has 100"):
        gm.freeze(model, (X[:100], COUNTS[:100]))
