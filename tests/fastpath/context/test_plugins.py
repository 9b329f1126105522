"""An eviction policy of the operator's own, from the configuration to the pager."""

import pytest

import hkos
from hkos_fastpath.context.paging import trial
from hkos_fastpath.context.paging.tuning import Tuning
from hkos_policies import loader
from hkos_policies.problems import ConfigError
from tests.kernel import Kernel

CONFIG = '[agents.a]\neviction = "mine.py:score"\n'
LARGEST_FIRST = "print('hello')\ndef score(page, now):\n    return -page.tokens\n"


def configured(folder, source):
    (folder / "mine.py").write_text(source)
    return loader.parse(CONFIG, folder)


def first_victim(config):
    pager = Tuning.of(config.agents["a"]).pager(60)
    for name, tokens in (("old", 10), ("large", 40), ("new", 20)):
        evicted = pager.map(name, tokens, load=True)
    return evicted, pager.stats().policy


def test_it_decides(tmp_path):
    config = configured(tmp_path, LARGEST_FIRST)
    trial.check_policies(config)
    (tmp_path / "mine.py").unlink()  # The fast path could not read it anyway.
    assert first_victim(config) == (["large"], "score")


@pytest.mark.parametrize(
    "body", ["1 / 0", "raise SystemExit", "return page.name", "page.tokens = 0", "score(page, now)"]
)
def test_one_that_fails_is_reported_and_breaks_nothing(tmp_path, caplog, body):
    config = configured(tmp_path, f"def score(page, now):\n    {body}\n")
    assert first_victim(config) == (["old"], "lru")
    [logged] = caplog.messages
    assert "mine.py" in logged


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("\ndef score(:", "mine.py, line 2: SyntaxError"),
        ("import beside", "line 1: ModuleNotFoundError"),
        ("score = 3", "defines no function score"),
        ("def score(page): ...", r"must take \(page, now\)"),
        ("import os; os._exit(0)", "ended its process"),
    ],
)
def test_one_that_does_not_load_is_refused(tmp_path, monkeypatch, source, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "beside.py").touch()
    with pytest.raises(ConfigError, match=rf"\[agents.a\]: eviction: .*{said}"):
        trial.check_policies(configured(tmp_path, source))


def test_one_that_never_finishes_loading_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "PATIENCE_S", 0.5)
    with pytest.raises(ConfigError, match="still running"):
        trial.check_policies(configured(tmp_path, "import time; time.sleep(600)"))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ('eviction = "lur"', "the nearest is 'lru'"),
        ('eviction = "gone.py:score"', "there is no file 'gone.py'"),
        ("context_target = 9\ncontext_budget = 8", "9 is past context_budget"),
        ('context_target = "all"', "context_target"),
        ("eviction_batch = 1", "eviction_batch"),
    ],
)
def test_bad_keys(tmp_path, keys, said):
    with pytest.raises(ConfigError, match=said):
        loader.parse(f"[agents.a]\n{keys}", tmp_path)


def test_check_start_and_reload_refuse_it(tmp_path):
    def refuses(*command):
        done = kernel.run(*command)
        return done.returncode == 2 and "mine.py, line 1: NameError" in done.stderr

    kernel, file = Kernel(tmp_path, CONFIG), tmp_path / "mine.py"
    file.write_text("oops")
    assert refuses("policy", "check")
    assert refuses("up", "--detach")
    file.write_text(LARGEST_FIRST)
    with kernel:
        kernel.cli("reload")
        file.write_text("oops")
        assert refuses("reload")


@pytest.mark.parametrize("mode", ["hybrid", "micro"])
def test_it_decides_in_a_live_kernel_and_is_reloaded(tmp_path, monkeypatch, mode):
    def evicted(key):
        with hkos.connect(key, context_budget=400) as task:
            for name, size in (("old", 200), ("large", 600), ("new", 400)):
                task.ctx.map(name, "x" * size)
            policy = task.ctx.stats().policy
            return [*task.ctx.fault(["old", "large"]).faults], policy

    (file := tmp_path / "mine.py").write_text(LARGEST_FIRST)
    config = f"{CONFIG}eviction_batch = 0\n[memory]\nvectors = false\n"
    with Kernel(tmp_path, config, mode) as kernel:
        monkeypatch.setenv("HKOS_HOME", str(kernel.home))
        assert evicted(key := kernel.key("a")) == (["large"], "score")
        file.write_text("def score(page, now):\n    raise SystemExit\n")
        kernel.cli("reload")
        assert evicted(key) == (["old"], "lru")
