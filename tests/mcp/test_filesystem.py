"""The real npm filesystem server, in the sandbox."""

import os
import shutil
import subprocess

import pytest

import hkos
from tests.kernel import need
from tests.mcp.kit import NODE_MODULES, Desk, listed, text

PACKAGE = "@modelcontextprotocol/server-filesystem"
CONFIG = f"""
[agents.reader]
tools = ["files_*"]
risk_budget = 10

[mcp.files]
command = ["npx", "{PACKAGE}", "./docs"]
read = ["./docs"]

[tools."files_read_*"]
effect = "read"

[tools.files_write_file]
risk = 1
"""


@pytest.fixture
def folder(tmp_path):
    need(shutil.which("node"), "node is not installed")
    need((NODE_MODULES / PACKAGE).exists(), "run npm install --no-package-lock in tests/mcp")
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "faq.txt").write_text("Refunds take three days.")
    return tmp_path


async def test_it_serves_once_it_is_installed_beside_the_configuration(folder):
    faq = {"path": str(folder / "docs" / "faq.txt")}
    with Desk(folder, CONFIG.replace(PACKAGE, f"{PACKAGE}@2026.8.31")) as kernel:
        (folder / "node_modules").symlink_to(NODE_MODULES)
        async with kernel.client(kernel.key("reader")) as session:
            read = await session.call_tool("files_read_text_file", faq)
            assert read.content[0].text == "Refunds take three days."
            assert "files_list_directory" in await listed(session)
            unpriced = await session.call_tool("files_move_file", {"source": faq["path"]})
            assert "has no price" in unpriced.content[0].text
            assert (await session.call_tool("files_write_file", faq | {"content": ""})).is_error
    assert (folder / "docs" / "faq.txt").read_text() == "Refunds take three days."


def test_it_serves_when_installed_globally_under_a_node_of_the_users_own(folder):
    prefix = folder / "nvm"
    package = prefix / "lib" / "node_modules" / PACKAGE
    shutil.copytree(NODE_MODULES / PACKAGE, package)
    shutil.copytree(NODE_MODULES, package / "node_modules", symlinks=True, dirs_exist_ok=True)
    (prefix / "bin").mkdir()
    node = prefix / "bin" / "node"
    shutil.copy(shutil.which("node"), node)
    need(subprocess.run([node, "--version"]).returncode == 0, "this node cannot be moved")
    env = {"PATH": f"{prefix / 'bin'}:{os.environ['PATH']}"}
    with Desk(folder, CONFIG, env=env) as kernel, kernel.connect(kernel.key("reader")) as task:
        read = task.tool_invoke("files_read_text_file", {"path": str(folder / "docs" / "faq.txt")})
        assert text(read) == "Refunds take three days."


def test_a_missing_package_is_met_with_how_to_install_it(folder):
    with (
        Desk(folder, CONFIG.replace(PACKAGE, f"{PACKAGE}@0.0.0")) as kernel,
        kernel.connect(kernel.key("reader")) as task,
        pytest.raises(hkos.ToolFailed, match=f"npm install --prefix {folder} {PACKAGE}@0.0.0"),
    ):
        task.tool_invoke("files_read_text_file", {"path": "faq.txt"})
