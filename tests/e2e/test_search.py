"""Search through a real kernel, with a real embedding model."""

import os
import signal

import hkos
from hkos_fastpath.inference.encoder import files
from tests.kernel import eventually, need

SMALL = "sentence-transformers/all-MiniLM-L6-v2"
CONFIG = f'[agents.ann]\n[agents.bob]\n[memory]\nmodel = "{SMALL}"\n'


def by_meaning(task):
    found = task.memory.search("a pet that barks", k=1)
    return found.vectors and not found.note and [page.key for page in found.pages]


def test_a_query_that_no_page_resembles_is_a_semantic_fault(boot):
    need(files.installed(), "the `local` extra is not installed")
    files.fetch(SMALL)
    with hkos.connect(boot(CONFIG).key("ann")) as task:
        task.ctx.map("car", "The engine needs oil")
        task.ctx.map("dog", {"animal": "Rex, our terrier"})
        eventually(lambda: not task.ctx.fault(query="oil").note)
        assert task.ctx.fault(query="French poetry").faults == {"French poetry": "semantic"}
        assert [page.key for page in task.ctx.fault(query="a pet that barks").pages] == ["dog"]


def test_a_model_that_cannot_be_fetched_leaves_search_lexical(boot):
    need(files.installed(), "the `local` extra is not installed")
    kernel = boot(CONFIG.replace(SMALL, "not/a/name"))
    with hkos.connect(kernel.key("ann")) as task:
        task.mem_write("car", "The engine needs oil")
        assert "embedder" not in kernel.pids()
        eventually(lambda: "cannot get the embedding model" in task.memory.search("oil").note)
        found = task.memory.search("oil")
        assert ([page.key for page in found.pages], found.vectors) == (["car"], False)


def test_meaning_is_searched_across_a_stall_a_kill_and_a_restart(boot, mode):
    need(files.installed(), "the `local` extra is not installed")
    files.fetch(SMALL)
    kernel = boot(CONFIG, mode)
    assert "embedder" not in kernel.pids()
    key = kernel.key("ann")
    with hkos.connect(kernel.key("bob")) as other:
        other.mem_write("his", "A pet that barks")
    with hkos.connect(key) as task:
        task.mem_write("car", "The engine needs oil")
        task.mem_write("dog", {"animal": "Rex, our terrier"})
        assert "loading" in task.memory.search("oil").note
        assert eventually(lambda: by_meaning(task)) == ["dog"]
        os.kill(worker := kernel.pids()["embedder"], signal.SIGSTOP)
        try:
            task.memory.put("tea", "Ann drinks oolong")
            found = task.memory.search("oolong")
        finally:
            os.kill(worker, signal.SIGKILL)
        assert ([page.key for page in found.pages], found.vectors) == (["tea"], False)
        assert eventually(lambda: by_meaning(task)) == ["dog"]
    kernel.down()
    kernel.up()
    with hkos.connect(key) as task:
        assert eventually(lambda: by_meaning(task)) == ["dog"]
