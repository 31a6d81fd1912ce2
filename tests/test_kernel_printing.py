"""The command that prints the kernels' source."""

import shlex
from unittest.mock import Mock

import pytest

from hvdtrain.kernels.__main__ import main as print_kernels
from hvdtrain.kernels.c import kernels as c_kernels
from hvdtrain.kernels.triton import kernels as triton_kernels
from tests.kernel_cases import SPLINE, kernels_of


@pytest.mark.parametrize(
    ("language", "module", "loader", "kernels_type"),
    [
        ("c", c_kernels, "load_library", c_kernels.CKernels),
        ("triton", triton_kernels, "load_module", triton_kernels.TritonKernels),
    ],
)
def test_the_command_prints_the_source_that_is_loaded(language, module, loader, kernels_type, monkeypatch, capsys):
    load = Mock()
    monkeypatch.setattr(module, loader, load)
    kernels_of(SPLINE, kernels_type)
    (source,) = load.call_args.args
    command = [language, *shlex.split("--layers 3 --features 8 4 4 --parity --knots 10 --float64")]

    print_kernels(command)
    assert capsys.readouterr().out == source
    print_kernels([*command, "--kernel", "gate0_adjoint"])
    one_kernel = capsys.readouterr().out
    assert one_kernel in source and "gate0_adjoint" in one_kernel and "gate0_value" not in one_kernel


def test_the_command_lists_the_steps_and_their_arrays(capsys):
    print_kernels(["steps"])
    assert "mix_in0_value(input_0e:value, mix_in.0e:value, sent_0e:value)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--kernel gate", "gate0_value"),
        ("--layers 0", "from 1 to"),
        ("--features 0", "positive"),
        ("--knots -1", "0 or"),
    ],
)
def test_the_command_refuses_bad_options(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        print_kernels(["c", *options.split()])
    assert message in capsys.readouterr().err
