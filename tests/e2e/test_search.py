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
