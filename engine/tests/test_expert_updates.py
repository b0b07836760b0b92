"""Experts whose weights are rearranged at load take updates, and come back from a sharded checkpoint."""

import pytest
import torch
from safetensors.torch import save

from expert_ranks import FAMILIES, build, checkpoint_of, step
from tandem.runner.residence import Origin, Residence
from tandem.runner.updates import Update


@pytest.mark.parametrize("family", FAMILIES)
def test_an_update_fills_the_weights_as_loading_does(family, tmp_path):
    parts, stored = build(family), checkpoint_of(family, 7, 32, 10)
    residence = Residence(parts, torch.zeros(1, 1), Origin(tmp_path, "", frozenset(stored), ""))
    wanted = step(parts, 9, 9)
    residence.save(tmp_path / "saved")

    for path in (None, str(tmp_path / "saved")):
        for target in parts.targets.values():
            target.zero_()
        update = Update("test", residence)
        update.append(save(stored))
        update.stage(path)
        update.commit()
        update.close()

        assert step(parts, 9, 9).equal(wanted)
