"""What `fit` learns of a meta-GP beside its variables, carried through `tf.train.Checkpoint`."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from ..blueprints.tree import holds
from ..core.functions import LocalNoise, SiteNoise
from ..errors import ArgumentError
from ..evidence.evidence import Evidence
from ..fitting.meta.noise import patch_slots
from ..fitting.meta.plan import with_default_noise

if TYPE_CHECKING:
    from .planned import PlannedSVGP


class Learned(tf.train.experimental.PythonState):
    def __init__(self, meta: "PlannedSVGP") -> None:
        self.meta = meta

    def serialize(self) -> str:
        plan, gp = self.meta._present_plan(), self.meta._parts().spec()
        # Without deviations, `q` holds all that the rows of the last fit say.
        evidence = (plan.without_new() if plan.spreads is None else plan).evidence
        patches = [gp.values[slot] for slot in patch_slots(gp)]
        state = plan.spreads, plan.by_rows, evidence.levels(), plan.default_noise, patches
        return json.dumps(state, default=np.ndarray.tolist)

    def deserialize(self, text: str) -> None:
        spreads, by_rows, levels, noise, patches = json.loads(text)
        plan, gp = self.meta._plan, self.meta._parts().spec()
        deviating = bool(spreads) or plan.spreads is not None
        for candidate in plan, plan.without_new():
            counts = {
                name: len(candidate.evidence.witnesses(name)) for name in candidate.evidence.members
            }
            if counts == {name: len(rows) for name, rows in levels}:
                arrays = [(name, np.array(rows)) for name, rows in levels]
                evidence, scales = candidate.evidence, candidate.evidence.scales
                evidence = Evidence.restored(evidence.modules, evidence.columns, arrays, scales)
                plan = replace(candidate, evidence=evidence)
                break
        else:
            if spreads:
                raise ArgumentError(
                    "The checkpoint is of a meta-GP with deviations over other modules or rows, "
                    "which a checkpoint does not hold. Use save and load."
                )
        by_rows = None if by_rows is None else tuple(by_rows)
        spreads, noise = spreads and np.array(spreads), tuple(noise)
        plan = replace(plan, spreads=spreads, by_rows=by_rows, default_noise=noise)
        gp = with_default_noise(plan, gp) if deviating else gp
        gp = gp.with_values(dict(zip(patch_slots(gp), map(np.array, patches))))
        # A noise level that is one number is a variable, which TensorFlow restores.
        outputs = zip(plan.outputs, gp.structure.outputs)
        local = [
            name
            for name, output in outputs
            if holds(output.node, LocalNoise) or holds(output.node, SiteNoise)
        ]
        self.meta._take_noise(gp, [name for name in local if name in self.meta._plan.default_noise])
        self.meta._take_plan(plan)
