"""The manual says what the code does."""

import ast
import re
from pathlib import Path
from typing import get_args

import hkos
from hkos.abi import records, syscalls
from hkos_policies import loader, schema
from tests.modelserver import Answer

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_reference_lists_every_syscall_event_and_key():
    text = (DOCS / "syscalls.md").read_text()
    for name, row in syscalls.TABLE.items():
        assert re.search(rf"\| `{name}` \| {row.right or ''} ?\| {row.layer} \|", text), name
    text = (DOCS / "log-format.md").read_text()
    for event in get_args(records.AnyEvent):
        (row,) = re.findall(rf"^\| `{event.__name__}` \|.*", text, re.MULTILINE)
        assert all(f"`{field}`" in row for field in event.__struct_fields__), row
    text = (DOCS / "configuration.md").read_text() + (DOCS / "mcp.md").read_text()
    for table in (schema.Kernel, *loader.SECTIONS.values()):
        assert [key for key in table.__struct_fields__ if f"`{key}`" not in text] == []


def test_every_link_leads_to_a_page_and_a_heading():
    for page in (DOCS.parent / "README.md", DOCS.parent / "CHANGELOG.md", *DOCS.glob("*.md")):
        for link in re.findall(r"\]\((?!https?:)(.*?)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / (name or page.name)
            assert target.exists(), (page.name, link)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in slugs, (page.name, link)


async def test_the_sdk_examples_run_on_the_example_configuration(boot, model):
    kernel = boot("")
    kernel.down()
    kernel.configure(
        blocks("configuration.md", "toml")[0].replace("http://127.0.0.1:8000/v1", model.url)
    )
    scope = {"key": kernel.up().key("refunds"), "hkos": hkos}
    plan = '{"steps": [{"goal": "look", "tools": ["lookup"]}]}'
    model.answer = lambda body: Answer(plan if "response_format" in body else "ok")
    for example in blocks("syscalls.md", "python"):
        if running := eval(
            compile(example, "syscalls.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), scope
        ):
            await running
    assert len(kernel.paid()) == 1
    assert len(kernel.records("TaskStarted")) == 4
