"""Saving and loading, and the guard against files that give back rows."""

import json
import os
import subprocess
import sys

import gpflow
import numpy as np
import pytest
from gpflow import kernels, likelihoods
from support import NOISE, SHARED_Z, assert_same, exact_svgp, line, matern, regions, rows

import gpflow_modular as gm

PREDICT_ELSEWHERE = """
import numpy as np, gpflow_modular as gm
X = np.load("X.npy")
np.save("found.npy", [gm.load(f"{name}.gpm").predict_y(X) for name in ("module", "model", "meta")])
"""


@pytest.fixture(scope="module")
def module():
    return gm.fit_module(rows(100), name="north")


def test_a_composite_kernel_predicts_alike_in_a_fresh_process(tmp_path):
    kernel = kernels.Matern52(lengthscales=[1.0, 2.0], active_dims=[0, 2])
    kernel += kernels.Periodic(kernels.RBF(), 3.0) * kernels.Linear(0.1)
    mean, data = gpflow.functions.Linear(np.zeros((3, 1)), [0.0]), rows(300, inputs=3)
    X = rows(10, inputs=3, seed=1)[0]
    model = gm.ModularSVGP(kernel, likelihoods.Gaussian(), X, mean_function=mean)
    with pytest.warns(gm.ConvergenceWarning):
        model.fit(data, maxiter=5)
    saved = {"module": model.freeze(data), "model": model, "meta": gm.MetaGP([model.freeze(data)])}
    for name, own in saved.items():
        own.save(tmp_path / f"{name}.gpm")
    np.save(tmp_path / "X.npy", X)
    subprocess.run([sys.executable, "-c", PREDICT_ELSEWHERE], cwd=tmp_path, check=True)
    expected = [own.predict_y(X) for own in saved.values()]
    np.testing.assert_allclose(np.load(tmp_path / "found.npy"), expected, rtol=0, atol=1e-10)


def test_a_loaded_meta_carries_on(tmp_path):
    modules = gm.fit_modules(regions(3, 100))
    meta = gm.MetaGP(modules[:2]).fit(rows(400, seed=8))
    meta.save(tmp_path / "meta.gpm", allow_disclosure=True)
    loaded = gm.load(tmp_path / "meta.gpm")
    assert isinstance(loaded, gm.MetaGP)
    assert_same(loaded.add(modules[2:]).fit(), meta.add(modules[2:]).fit(), method="predict_y")


def test_a_custom_kernel_must_be_registered(tmp_path):
    class Cauchy(kernels.IsotropicStationary):
        def K_r2(self, r2):
            return self.variance / (1 + r2)

    module, path = gm.fit_module(rows(100), kernel=Cauchy()), tmp_path / "own.gpm"
    with pytest.raises(gm.UnregisteredClassError, match=r"register\(.*Cauchy"):
        module.save(path)
    assert not path.exists()
    gm.register(Cauchy)
    module.save(path)
    assert_same(gm.load(path), module, atol=1e-10)


def newer(content):
    size = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + size])
    header["__metadata__"]["format_version"] = "99"
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[8 + size :]


DAMAGE = {
    "truncated": (lambda content: content[:-20], "truncated|damaged"),
    "flipped": (lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:], "checksum"),
    "renamed": (lambda content: content.replace(b"north", b"forth"), "checksum"),
    "newer": (newer, "version|newer"),
    "foreign": (lambda content: b"x,y\n1,2\n", "not a"),
    "empty": (lambda content: b"", "not a|truncated"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_named_with_the_cause(module, damage, tmp_path):
    (spoil, cause), path = DAMAGE[damage], tmp_path / "site.gpm"
    module.save(path)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(gm.FileFormatError, match=f"(?s)site.gpm.*({cause})"):
        gm.load(path)


def test_a_failed_save_leaves_the_old_file_whole(module, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    path = tmp_path / "site.gpm"
    module.save(path)
    monkeypatch.setattr(os, "replace", full_disk)
    with pytest.raises((OSError, gm.ModularError), match="No space"):
        module.renamed("south").save(path)
    assert gm.load(path).name == "north" and list(tmp_path.iterdir()) == [path]


def with_a_far_row():
    X, y = rows(200)
    X[0], y[0] = 30.0, 7.0
    return X, y


def sparse(data, Z):
    return gm.freeze(gpflow.models.SGPR(data, matern(), Z, noise_variance=NOISE))


RISKS = {
    "on a row": lambda: sparse(rows(200), np.vstack([SHARED_Z, rows(200)[0][:1] + 1e-7])),
    "fewer than 5": lambda: sparse(rows(49), SHARED_Z),
    "leverage": lambda: sparse(with_a_far_row(), np.vstack([SHARED_Z, [29.9]])),
    "unchecked": lambda: gm.freeze(exact_svgp(rows(200), matern(), SHARED_Z)),
    "sit on a row": lambda: gm.freeze(gpflow.models.GPR(rows(30), matern())),
}


@pytest.mark.parametrize("risk", RISKS)
def test_every_writer_refuses_a_site_that_could_give_back_rows(module, risk, tmp_path):
    risky, path = RISKS[risk](), tmp_path / "file"
    meta = gm.MetaGP([module, risky])
    for own in risky, meta, meta.freeze():
        for write in own.save, lambda path, own=own: gm.export_saved_model(own, path):
            with pytest.raises(gm.DisclosureError, match=f"{risk}.*allow_disclosure"):
                write(path)
    assert not path.exists()
    risky.save(path, allow_disclosure=True)
    with pytest.raises(gm.DisclosureError):
        gm.load(path).save(path)
    meta.remove(risky.name).save(path)


def test_a_few_new_rows_are_guarded_too(module, tmp_path):
    with pytest.raises(gm.DisclosureError, match="new rows"):
        gm.MetaGP([module]).fit(rows(3)).save(tmp_path / "meta.gpm")


def test_an_inducing_point_on_five_equal_rows_is_allowed(tmp_path):
    X = np.repeat(line(0, 4, 8), 5, 0)
    sparse((X, rows(40)[1]), line(0, 4, 8)).save(tmp_path / "site.gpm")
    assert gm.load(tmp_path / "site.gpm").num_data == 40


@pytest.mark.filterwarnings("ignore::gpflow_modular.WithheldRowsWarning")
def test_an_isolated_row_cannot_be_read_back(tmp_path):
    guesses = []
    for secret in 7.0, -7.0:
        X, y = with_a_far_row()
        y[0] = secret
        gm.fit_module((X, y)).save(tmp_path / "site.gpm")
        flexible = {"kernel": matern(100.0), "inducing_variable": line(0, 30, 61)}
        loaded = gm.load(tmp_path / "site.gpm")
        guesses.append(
            [own.predict_f(X[:1])[0] for own in (loaded, gm.MetaGP([loaded], **flexible))]
        )
    assert np.abs(np.subtract(*guesses)).max() < 1


@pytest.mark.filterwarnings("ignore::gpflow_modular.WithheldRowsWarning")
@pytest.mark.parametrize("inputs", [1, 3])
def test_defaults_pass_the_guard_on_heavy_tails(inputs):
    random = np.random.default_rng(0)
    tables = [random.standard_t(1.5, (size, inputs)) for size in (12, 40, 200, 600)]
    parts = [(X, np.tanh(X[:, 0]) + random.normal(0, 0.2, len(X))) for X in tables]
    for module, X in zip(gm.fit_modules(parts), tables):
        assert module.disclosure_risks() == ()
        assert module.num_data + module.withheld == len(X)
        assert module.withheld <= 2 + 0.05 * len(X)
