"""GPyTorch's batched SVGP on the parts in an `.npz` file. `speed.py --torch PYTHON` runs this.

It stops at the given bound or at the time limit, and prints its best bound and the seconds that
took, as JSON. The interpreter needs only NumPy and GPyTorch.
"""

import json
import sys
import time

import gpytorch
import numpy as np
import torch


class Batched(gpytorch.models.ApproximateGP):
    def __init__(self, Z):
        batch = {"batch_shape": Z.shape[:1]}
        q = gpytorch.variational.NaturalVariationalDistribution(Z.shape[1], **batch)
        super().__init__(
            gpytorch.variational.VariationalStrategy(self, Z, q, learn_inducing_locations=False)
        )
        # As the package chooses: a Matérn kernel where the points are enough for one.
        rich = Z.shape[1] > 8 * max(Z.shape[2], 2)
        family = gpytorch.kernels.MaternKernel if rich else gpytorch.kernels.RBFKernel
        self.mean = gpytorch.means.ConstantMean(**batch)
        self.kernel = gpytorch.kernels.ScaleKernel(
            family(ard_num_dims=Z.shape[2], **batch), **batch
        )
        self.kernel.base_kernel.lengthscale = max(2.0, Z.shape[2] ** 0.5)

    def forward(self, X):
        return gpytorch.distributions.MultivariateNormal(self.mean(X), self.kernel(X))


def train(X, y, Z, goal, limit):
    """Natural gradients for `q` and Adam for the rest. Bounds are in raw units, in nats a row."""
    start = time.perf_counter()
    offset, scale, y_scale = X.mean(1, True), X.std(1, keepdim=True), y.std(1, keepdim=True)
    X, Z, y = (X - offset) / scale, (Z - offset) / scale, (y - y.mean(1, True)) / y_scale
    model, likelihood = Batched(Z), gpytorch.likelihoods.GaussianLikelihood(batch_shape=y.shape[:1])
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=y.shape[1])
    optimisers = (
        gpytorch.optim.NGD(model.variational_parameters(), num_data=y.shape[1], lr=1.0),
        torch.optim.Adam([*model.hyperparameters(), *likelihood.parameters()], lr=0.3),
    )
    best = {"bound": -np.inf}
    while best["bound"] < goal and time.perf_counter() - start < limit:
        bounds = elbo(model(X), y)
        if (bound := (bounds.mean() - y_scale.log().mean()).item()) > best["bound"]:
            best = {"bound": bound, "seconds": time.perf_counter() - start}
        (-bounds.sum()).backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    return best


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    with np.load(sys.argv[1]) as file:
        tensors = [torch.from_numpy(file[name]) for name in ("X", "y", "Z")]
        # One step on two parts, off the clock: PyTorch's first step imports for a second.
        train(*(tensor[:2] for tensor in tensors), goal=-1e300, limit=np.inf)
        print(json.dumps(train(*tensors, float(file["goal"]), float(file["limit"]))))
