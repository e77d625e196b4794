"""Private modules on one basis, read together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from gpflow.likelihoods import Gaussian, Likelihood
from scipy import special

from ..data.align import Alignment, Holder, joint_columns
from ..data.columns import Columns
from ..likelihoods import Bernoulli
from ..privacy.differential.pool import InverseLink, readings
from ..privacy.differential.release import Release
from .member import Member


def inverse_link(likelihood: Likelihood) -> InverseLink | None:
    if type(likelihood) is Gaussian:
        return None
    if isinstance(likelihood, Bernoulli):
        return special.expit
    return lambda f: np.asarray(likelihood.invlink(f))


def pooled(members: Sequence[Member], columns: Columns) -> list[Member]:
    """The members of one output, with each private one's site as all on its basis show it."""
    by_basis, members = defaultdict(list), list(members)
    for k, member in enumerate(members):
        if release := member.module.release:
            by_basis[release.basis, release.target].append(k)
    for places in by_basis.values():
        places.sort(key=lambda k: members[k].module.identity)  # whatever order they came in
        modules = [members[k].module for k in places]
        own = joint_columns([Holder(m.name, m.source.columns, m.Z) for m in modules])
        link = inverse_link(members[places[0]].output.likelihood)
        found = readings([cast(Release, module.release) for module in modules], own, link)
        alignment = Alignment.between(own, columns)
        Z = found[0].site.Z if alignment is None else alignment.points(found[0].site.Z)
        for k, (site, rows, moments, noise) in zip(places, found):
            ((alone,),) = members[k].witnesses
            witness = replace(
                alone,
                site=replace(site, Z=Z),
                rows=rows,
                moments=moments,
                scatter=alone.scatter._replace(noise=noise),
                own_noise=None if link else np.full(len(Z), noise),
            )
            members[k] = replace(members[k], witnesses=((witness,),))
    return members
