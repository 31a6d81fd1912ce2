import pytest

from tests.chaos import chaos


@pytest.mark.full
def test_a_kill_in_each_phase_changes_nothing(tmp_path, capsys):
    chaos(tmp_path, kills=4, seed=1)
    assert capsys.readouterr().out.count("; status") == 4
