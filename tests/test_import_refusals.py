"""Files that are no model, are damaged, or would run code if they were unpickled."""

import io
import os
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from hvdtrain.cli import main
from hvdtrain.models.importers.torch_files import Archive
from hvdtrain.models.importers.unpickling import Record
from hvdtrain.models.saving import MODEL


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def saved(value, **options):
    stream = io.BytesIO()
    torch.save(value, stream, **options)
    return stream.getvalue()


def refusal(folder, capsys, content):
    (folder / "peer.model").write_bytes(content)
    assert main(["import", str(folder / "peer.model"), str(folder / "out.safetensors")]) == 2
    assert not (folder / "out.safetensors").exists()
    (message,) = capsys.readouterr().err.splitlines()
    assert "peer.model" in message
    return message


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("how", ["function", "source text", "nested"])
def test_a_file_that_would_leave_a_mark_leaves_none(tmp_path, capsys, protocol, how):
    mark = tmp_path / "mark"
    call = Calls(os.mkdir, str(mark))
    if how == "source text":  # every MACE file names this function, so no list of allowed names could help
        source = f"import os; os.mkdir({str(mark)!r})\ndef forward(self): pass"
        call = Calls(torch.fx.graph_module._exec_with_source, source, {})
    elif how == "nested":
        call = Calls(torch.storage._load_from_bytes, saved(call, _use_new_zipfile_serialization=False))
    content = saved({"config": {"_type_map": call}, "model_state_dict": call}, pickle_protocol=protocol)
    refusal(tmp_path, capsys, content)
    assert not mark.exists()
    torch.load(io.BytesIO(content), weights_only=False)
    assert mark.exists()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_tensors_and_plain_values_are_rebuilt_as_torch_rebuilds_them(protocol):
    matrix = torch.arange(12.0).view(3, 4)
    tensors = [matrix.T, matrix[1:, ::2], torch.nn.Parameter(matrix.double()), torch.tensor(True), torch.zeros(0, 3)]
    plain = {"text": "Å", 3: [None, 2**70, (1.5, b"\xff")], "scalar": np.float32(0.5)}
    content = saved({"tensors": tensors, "plain": plain, "other": range(3)}, pickle_protocol=protocol)
    ours = Archive(content).load()
    torch.testing.assert_close(ours["tensors"], [tensor.detach() for tensor in tensors], rtol=0, atol=0)
    assert ours["plain"] == plain
    assert isinstance(ours["other"], Record)


def inflating():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/data.pkl", bytes(20_000_000))
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "it is empty"),
        (lambda: b"<html>Not found</html>", "no model file of a known kind"),
        (lambda: pickle.dumps({"a": 1}), "no model file of a known kind"),
        (lambda: saved({"weight": torch.ones(500)})[:900], "cut short or damaged"),
        (lambda: saved({"weight": torch.ones(2)}), "holds no whole model"),
        (lambda: saved({"weight": torch.ones(1).expand(2**20, 2**20)}), "has only 1 values"),
        (lambda: saved({"config": {"_type_map": {}}, "model_state_dict": {}}), "it lacks 'version'"),
        (lambda: saved({"config": {"_type_map": {}, "version": "2.0"}, "model_state_dict": {}}), "sevenn 2.0"),
        (inflating, "claim to unpack to 20,000,000"),
    ],
)
def test_what_is_no_whole_model_gets_one_message(tmp_path, capsys, content, message):
    assert message in refusal(tmp_path, capsys, content())


def test_a_nequix_file_that_is_cut_short_is_refused(real_data, tmp_path, capsys):
    file = real_data.parent / "models/nequix-mp-1.nqx"
    if not file.exists():
        pytest.skip(f"needs {file}")
    assert "cut short" in refusal(tmp_path, capsys, file.read_bytes()[:-100])


def test_a_users_other_file_is_never_replaced(tmp_path, capsys):
    source = tmp_path / "peer.model"
    content = saved({})
    source.write_bytes(content)
    assert main(["import", str(source), str(source)]) == 2
    assert "is not replaced" in capsys.readouterr().err
    assert source.read_bytes() == content


def test_an_hvdtrain_model_is_neither_replaced_nor_imported(tmp_path, capsys):
    source, trained = tmp_path / "peer.model", tmp_path / "trained.safetensors"
    source.write_bytes(saved({}))
    content = safetensors.torch.save({"weight": torch.ones(1)}, {"format": MODEL.name})
    trained.write_bytes(content)
    assert main(["import", str(source), str(trained)]) == 2
    assert "is not replaced" in capsys.readouterr().err
    assert trained.read_bytes() == content
    assert main(["import", str(trained), str(tmp_path / "other.safetensors")]) == 2
    assert "is an hvdtrain model already" in capsys.readouterr().err
