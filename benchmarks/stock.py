"""The baselines: stock GPflow, compiled, on standardised data and from a sensible start."""

import gpflow
import numpy as np
import tensorflow as tf
from gpflow.keras import tf_keras
from scipy.cluster.vq import kmeans2
from scipy.spatial import KDTree


class Standardised:
    """Standardised `data` for a stock `model`, and that model's predictions in raw units."""

    def __init__(self, data, targets_too=True):
        X, y = data
        self.x_offset, self.x_scale = X.mean(0), np.where(X.std(0) > 0, X.std(0), 1)
        self.y_offset, self.y_scale = (y.mean(), y.std()) if targets_too else (0.0, 1.0)
        self.data, self.model = self.rows(data), None

    def inputs(self, X):
        return (X - self.x_offset) / self.x_scale

    def rows(self, data):
        return self.inputs(data[0]), (data[1] - self.y_offset) / self.y_scale

    def inducing(self, given):
        """Standardised inducing points, from raw ones or from their number."""
        return spread(self.data[0], given) if np.ndim(given) == 0 else self.inputs(given)

    def predict_y(self, X):
        mean, var = self.model.predict_y(self.inputs(X))
        return mean.numpy() * self.y_scale + self.y_offset, var.numpy() * self.y_scale**2

    def compiled_predict_y(self, X):
        """For an `SGPR` of many rows, whose every prediction passes over them."""
        mean, var = tf.function(self.model.predict_y)(self.inputs(X))
        return mean.numpy() * self.y_scale + self.y_offset, var.numpy() * self.y_scale**2

    def predict_log_density(self, data):
        return self.model.predict_log_density(self.rows(data)).numpy() - np.log(self.y_scale)


def spread(X, count):
    """Inducing points: evenly spaced along one input, and k-means centres for more."""
    if X.shape[1] == 1:
        return np.linspace(X.min(0), X.max(0), count)
    return kmeans2(X[:: max(len(X) // 5000, 1)], count, minit="++", seed=0)[0]


def kernel_for(Z, variance=1.0, family=gpflow.kernels.SquaredExponential):
    """An ARD kernel that these points can resolve: lengthscales of 1.5 times their spacing."""
    sd = np.where(Z.std(0) > 0, Z.std(0), 1)
    spacing = np.median(KDTree(Z / sd).query(Z / sd, 2)[0][:, 1])
    return family(variance=variance, lengthscales=1.5 * spacing * sd)


def logit():
    return gpflow.likelihoods.Bernoulli(invlink=tf.sigmoid)


def lbfgs(model, loss, maxiter=1000):
    return gpflow.optimizers.Scipy().minimize(
        loss, model.trainable_variables, options={"maxiter": maxiter}
    )


def adam(model, data, batch_size, rate=0.01, natural_rate=None):
    """A compiled minibatch step. With `natural_rate`, `q` takes natural gradients."""
    X, Y = map(tf.constant, data)
    if natural_rate:
        natural = gpflow.optimizers.NaturalGradient(natural_rate)
        gpflow.set_trainable([model.q_mu, model.q_sqrt], False)
    optimiser, variables = tf_keras.optimizers.Adam(rate), model.trainable_variables
    random = tf.random.Generator.from_seed(0)

    @tf.function
    def step():
        rows = random.uniform([batch_size], 0, len(data[0]), tf.int32)

        def loss():
            return model.training_loss((tf.gather(X, rows), tf.gather(Y, rows)))

        if natural_rate:
            natural.minimize(loss, [(model.q_mu, model.q_sqrt)])
        optimiser.minimize(loss, variables)

    return step


def sgpr(data, inducing, *, learn_on=None, kernel=kernel_for):
    """`SGPR` and L-BFGS, with `Z` held. `learn_on` rows, if given, set the hyperparameters."""
    own = Standardised(data)
    Z = own.inducing(inducing)
    stride = max(len(data[0]) // learn_on, 1) if learn_on else 1
    sample = tuple(array[::stride] for array in own.data)
    mean = gpflow.functions.Constant()
    model = gpflow.models.SGPR(sample, kernel(Z), Z, mean_function=mean, noise_variance=0.3)
    gpflow.set_trainable(model.inducing_variable, False)
    lbfgs(model, model.training_loss)
    if stride > 1:
        model = gpflow.models.SGPR(
            own.data, model.kernel, Z, mean_function=mean, likelihood=model.likelihood
        )
    own.model = model
    return own


def untrained_svgp(data, inducing, likelihood=None, kernel=kernel_for):
    """An `SVGP`, Gaussian by default, with one latent GP for each function of the likelihood."""
    likelihood = likelihood or gpflow.likelihoods.Gaussian(0.5)
    functions = likelihood.latent_dim or 1
    own = Standardised(data, functions > 1 or isinstance(likelihood, gpflow.likelihoods.Gaussian))
    Z = own.inducing(inducing)
    points, covariance = gpflow.inducing_variables.InducingPoints(Z), kernel(Z)
    if functions > 1:
        covariance = gpflow.kernels.SeparateIndependent([kernel(Z, 0.3) for _ in range(functions)])
        points = gpflow.inducing_variables.SharedIndependentInducingVariables(points)
    own.model = gpflow.models.SVGP(
        covariance,
        likelihood,
        points,
        mean_function=gpflow.functions.Constant(np.zeros(functions)),
        num_latent_gps=functions,
        num_data=len(data[0]),
    )
    return own


def svgp(data, inducing, likelihood, *, move_inducing=False, maxiter=1000, kernel=kernel_for):
    """`SVGP` and L-BFGS on all rows."""
    own = untrained_svgp(data, inducing, likelihood, kernel)
    gpflow.set_trainable(own.model.inducing_variable, move_inducing)
    lbfgs(own.model, own.model.training_loss_closure(own.data, compile=False), maxiter)
    return own


def minibatch_svgp(
    data, inducing, steps, likelihood=None, *, move_inducing=True, batch_size=1024, **rates
):
    own = untrained_svgp(data, inducing, likelihood)
    gpflow.set_trainable(own.model.inducing_variable, move_inducing)
    step = adam(own.model, own.data, batch_size, **rates)
    for _ in range(steps):
        step()
    return own


def compiled(predict, inputs):
    return tf.function(predict, input_signature=[tf.TensorSpec([None, inputs], tf.float64)])
