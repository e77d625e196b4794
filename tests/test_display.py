"""What modules and models show of themselves."""

import html
from xml.etree import ElementTree

import gpflow
import pytest
from deploy_cases import table, team_meta, wave_modules, wave_svgp
from IPython.core.formatters import DisplayFormatter

import gpflow_modular as gm


@pytest.mark.parametrize(
    "make, facts",
    [
        (lambda: wave_modules()[0], ["FrozenModule", "part0", "150", "Gaussian"]),
        (wave_svgp, ["ModularSVGP", "Matern52", "10", "Gaussian"]),
        (team_meta, ["MetaGP", "750", "price", "Bernoulli", "Poisson", "dose"]),
    ],
)
def test_text_and_html_give_the_main_facts(make, facts):
    thing = make()
    notebook = DisplayFormatter().format(thing)[0]
    for shown in repr(thing), notebook["text/plain"], notebook["text/html"]:
        assert [fact for fact in facts if fact not in shown] == []


def test_names_are_escaped():
    name, output, column = "<script>alert(1)</script>", "<img src='x'>", 'a & "b"\n</td>'
    X, y = table()
    X = X.rename(columns={"age": column})
    module = gm.fit_module((X, y), name=name, output=output)
    svgp = gm.ModularSVGP(gpflow.kernels.RBF(), gpflow.likelihoods.Gaussian(), X[:3])
    meta = gm.MetaGP([module])
    for thing, names in (module, [name, output, column]), (meta, [output]), (svgp, [column]):
        page = ElementTree.fromstring(thing._repr_html_())
        assert {part.tag for part in page.iter()} == {"table", "caption", "b", "tr", "th", "td"}
        assert all(own in "".join(page.itertext()) for own in names)
        assert "\n" not in repr(thing)
    assert html.escape(name) in meta.report()._repr_html_()
