import re

from hypothesis import given
from hypothesis import strategies as st

from hkos_fastpath.tools.mcp.names import public, read_by
from hkos_policies.policy import server_of
from hkos_policies.schema import Config, Mcp

SERVERS = ["a", "a_b", "a_", "a-b", "s" * 32]
CONFIG = Config(mcp=dict.fromkeys(SERVERS, Mcp()))

servers = st.sampled_from(SERVERS)
tools = st.text("ab_-.é", max_size=70) | st.sampled_from(["resources", "b_prompts", "x\n"])


@given(servers, tools)
def test_a_name_is_well_formed_and_stays_with_its_server(server, tool):
    name = public(CONFIG, server, tool)
    assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)
    assert server_of(CONFIG, name) == server
    assert read_by(CONFIG, name) is None


@given(servers, tools)
def test_no_tool_can_take_the_name_that_another_was_given(server, tool):
    name = public(CONFIG, server, tool)
    lookalike = name.removeprefix(f"{server}_")
    assert lookalike == tool or public(CONFIG, server, lookalike) != name


def test_names_are_the_same_in_every_run():
    assert public(CONFIG, "a", "search") == "a_search"
    assert public(CONFIG, "a", "dotted.name") == "a_dotted_name-10c733ab"
