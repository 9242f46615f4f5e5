"""From the settings in which layers differ to the repairs that mend them."""

import numpy as np

from rope_export.core.sizes import named_layers
from rope_export.detect.attention.scores import Setting
from rope_export.rewrite.attention_settings import SettingRepair
from rope_export.verification.attention.evidence import AttentionEvidence


def setting_repairs(evidence: AttentionEvidence) -> list[SettingRepair]:
    """Return one repair for all the layers that differ in the same way."""
    layers: dict[Setting, tuple[str, list[int]]] = {}
    for index, result in evidence.layers.items():
        for difference in result.differences:
            if difference.setting:
                layers.setdefault(difference.setting, (difference.text.partition("; they")[0], []))[1].append(
                    index
                )
    return [
        SettingRepair(
            named_layers(own), fault, [cut for index in own for cut in evidence.cuts[index]], setting
        )
        for setting, (fault, own) in layers.items()
    ]


def may_be_folded(setting: Setting) -> bool:
    """A file with no scale at all has most likely multiplied it into the weights of q or k."""
    return setting.name == "scale" and bool(np.isclose(setting.own or 0, 1, rtol=1e-2))
