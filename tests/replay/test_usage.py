"""`hkos audit replay`, as people type it."""

import pytest

from hkos.cli.audit.replay import _as_typed
from hkos_policies.problems import ConfigError


def typed(text):
    return _as_typed(["audit", "replay", *text.split(" ")])


@pytest.mark.parametrize("own", ["--json --env A t-1,t-2", "t-1,t-2 --env A --json"])
def test_options_go_on_either_side_of_the_task_and_the_program_keeps_its_own(own):
    found = typed(f"{own} -- go --env B -- x")
    assert (found.tasks, found.json, found.env) == (["t-1", "t-2"], True, ["A"])
    assert found.command == ["go", "--env", "B", "--", "x"]


@pytest.mark.parametrize(
    "text", ["t-1 --", "-- go on", "t-1 --workspace .", "t-1 t-2", "t-1 --json go", "t-1 --bundle"]
)
def test_half_a_rerun_is_not_taken_for_something_else(text):
    with pytest.raises(ConfigError, match="TASK -- python"):
        typed(text)


@pytest.mark.parametrize("text", ["", "t-1,"])
def test_an_empty_id_does_not_mean_every_task(text, capsys):
    with pytest.raises(SystemExit):
        typed(text)
    assert "id is empty" in capsys.readouterr().err
