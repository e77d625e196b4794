"""A module and its file keep what the user set on a parameter: `trainable`, a prior and bounds."""

import gpflow
import numpy as np
import pytest
import tensorflow_probability as tfp
from gpflow import functions, kernels, likelihoods, models
from gpflow.utilities import parameter_dict
from support import SHARED_Z, matern, rows

import gpflow_modular as gm

DATA = rows(80)
tfb, tfd, f64 = tfp.bijectors, tfp.distributions, np.float64


def parts():
    kernel = kernels.Periodic(kernels.RBF(), 3.1) + matern()
    periodic, local = kernel.kernels
    mean = functions.Linear([[0.3]], [0.0])
    likelihood = likelihoods.Gaussian(0.2, variance_lower_bound=0.05)
    gpflow.set_trainable([periodic.period, mean.A], False)
    local.lengthscales = gpflow.Parameter(1.0, transform=tfb.Sigmoid(f64(0.5), f64(2)))
    local.variance.prior = tfd.Weibull(f64(2), f64(1))
    likelihood.variance.prior, likelihood.variance.prior_on = tfd.Normal(f64(0), 3), "unconstrained"
    return {"kernel": kernel, "mean_function": mean, "likelihood": likelihood}


def by_fit(**options):
    return gm.fit_module(DATA, **parts(), **options)


@pytest.mark.parametrize(
    "make",
    [
        by_fit,
        lambda: by_fit(hyperparameters="fixed"),
        lambda: gm.fit_modules([DATA, rows(80, seed=1)], hyperparameters="shared", **parts())[0],
        lambda: gm.freeze(models.SGPR(DATA, inducing_variable=SHARED_Z, **parts())),
        lambda: gm.ModularSVGP(inducing_variable=SHARED_Z, **parts()).freeze(DATA),
    ],
    ids=["own", "fixed", "shared", "stock", "model"],
)
def test_a_module_and_its_file_show_the_users_settings_and_no_others(make, tmp_path):
    make().save(tmp_path / "module.gpm", allow_disclosure=True)
    module = gm.load(tmp_path / "module.gpm")
    for name, part in parts().items():
        found = parameter_dict(getattr(module, name))
        for path, given in parameter_dict(part).items():
            assert found[path].trainable == given.trainable
            given.assign(found[path])
            assert float(found[path].log_prior_density()) == pytest.approx(
                float(given.log_prior_density())
            )
    assert module.kernel.kernels[0].period.numpy() == pytest.approx(3.1)
    assert limits(module.kernel.kernels[1].lengthscales) == pytest.approx([0.5, 2])
    assert limits(module.likelihood.variance)[0] == pytest.approx(0.05)


def limits(parameter):
    return parameter.transform.forward(np.array([-50.0, 50.0])).numpy().tolist()


def test_settings_move_into_raw_units(tmp_path):
    own = parts() | {"mean_function": functions.Constant(0.5)}
    gpflow.set_trainable(own["mean_function"], False)
    model = models.SGPR(DATA, inducing_variable=SHARED_Z, **own)
    module = gm.freeze(model, x_scaler=(7, 10), y_scaler=(5, 0.01))
    module.save(tmp_path / "module.gpm", allow_disclosure=True)
    module = gm.load(tmp_path / "module.gpm")
    periodic, local = module.kernel.kernels
    assert not periodic.base.period.trainable and not module.mean_function.c.trainable
    assert limits(local.lengthscales) == pytest.approx([5, 20])
    assert limits(module.likelihood.variance)[0] == pytest.approx(0.05e-4)
    for raw, scaled in [
        (local.variance, model.kernel.kernels[1].variance),
        (module.likelihood.variance, model.likelihood.variance),
    ]:
        assert float(raw.log_prior_density() - scaled.log_prior_density()) == pytest.approx(
            np.log(1e4)
        )
    gm.MetaGP([module]).fit().save(tmp_path / "meta.gpm", allow_disclosure=True)


@pytest.mark.parametrize("bounds", [tfb.Sigmoid(f64(0.5), f64(2)), tfb.SoftClip(f64(0.5), f64(2))])
@pytest.mark.parametrize("side, value", [(-800, 0.5), (800, 2)])
def test_a_value_that_was_trained_onto_its_bound_can_be_shown(bounds, side, value):
    kernel = matern()
    kernel.lengthscales = gpflow.Parameter(1.0, transform=bounds)
    kernel.lengthscales.unconstrained_variable.assign(side)
    module = gm.freeze(models.SGPR(DATA, kernel, SHARED_Z))
    assert module.kernel.lengthscales.numpy() == pytest.approx(value)
