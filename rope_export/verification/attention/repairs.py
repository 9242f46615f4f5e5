"""Turns the settings in which layers differ into the repairs that mend them."""

import numpy as np

from rope_export.core.sizes import named_layers
from rope_export.detect.attention.scores import Setting
from rope_export.rewrite.attention_settings import SettingRepair
from rope_export.verification.attention.evidence import AttentionEvidence


def setting_repairs(evidence: AttentionEvidence) -> list[SettingRepair]:
    """Return one repair for all the layers that differ in the same way."""
    faults: dict[Setting, str] = {}
    layers: dict[Setting, list[int]] = {}
    for index, result in evidence.layers.items():
        for difference in result.differences:
            if difference.setting:
                # The rest of the text says where the file and the model first differ.
                fault, _, _ = difference.text.partition("; they")
                faults.setdefault(difference.setting, fault)
                layers.setdefault(difference.setting, []).append(index)

    repairs = []
    for setting, indices in layers.items():
        cuts = [cut for index in indices for cut in evidence.cuts[index]]
        repairs.append(SettingRepair(named_layers(indices), faults[setting], cuts, setting))
    return repairs


def may_be_folded(setting: Setting) -> bool:
    """Tell whether the file has no scale at all, and so most likely has it in the weights of q or k."""
    return setting.name == "scale" and bool(np.isclose(setting.own or 0, 1, rtol=1e-2))
