"""What is too large gets a message with a cure that can work."""

import pytest
import torch

import hvdtrain
from hvdtrain.cli import main
from hvdtrain.models.potential import Potential
from hvdtrain.runtime.errors import ExplainedError
from tests import samples


@pytest.fixture
def no_room_for_64_atoms():
    def hook(module, arguments):
        if isinstance(module, Potential) and len(arguments[0].species) >= 64:
            torch.empty(2**55)

    with torch.nn.modules.module.register_module_forward_pre_hook(hook):
        yield


def test_a_model_that_cannot_fit_is_refused_before_it_is_built(sample_data, tmp_path):
    model = {"features": 4096, "layers": 32, "l_max": 3, "parity": True}
    with pytest.raises(hvdtrain.InputError, match=r"would have [\d,]+ parameters.* lower model.features"):
        hvdtrain.train(samples.config(sample_data, tmp_path / "run", model=model))
    assert not (tmp_path / "run").exists()


def test_max_edges_is_advised_only_where_it_can_help(sample_data, tmp_path, no_room_for_64_atoms):
    with pytest.raises(ExplainedError, match=r"with 4 frames .* Set training.max_edges to \d+"):
        hvdtrain.train(samples.config(sample_data, tmp_path))
    with pytest.raises(ExplainedError, match=r"train.xyz, frame \d+ \(64 atoms.* does not fit") as error:
        hvdtrain.train(samples.config(sample_data, tmp_path, training={"max_edges": 300}))
    assert "max_edges" not in str(error.value)


def test_evaluate_names_the_frame_that_does_not_fit(unbroken, sample_data, capsys, no_room_for_64_atoms):
    assert main(["evaluate", str(unbroken), str(sample_data / "three.xyz")]) == 1
    assert "three.xyz, frame 0 (64 atoms" in capsys.readouterr().err
