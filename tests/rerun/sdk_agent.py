"""Makes every kind of call that the SDK has, and prints what it is told. Arguments change it."""

import asyncio
import sys
import time
from contextlib import suppress
from pathlib import Path

import hkos

SCENE, *CHANGES = sys.argv[1:]


def attempt(call, *arguments, **options):
    try:
        print(call(*arguments, **options))
    except hkos.KernelError as error:
        print(type(error).__name__, error, error.id)


def refund(task):
    steps = [lambda: task.mem_write("seen", 1), lambda: task.mem_read("note")]
    if "swap" in CHANGES:
        steps.reverse()
    order = task.tool_invoke("lookup", {"order": "A1"})
    for step in steps:
        print(step())
    manner = "kind\x1b[2J" if "prompt" in CHANGES else "brief"
    rules = {"role": "system", "content": f"You refund orders.\nBe {manner}.\nNever guess."}
    print(task.llm_infer([rules, {"role": "user", "content": str(order)}]).text)
    if "stop" not in CHANGES:
        print(task.irrev_commit("refund", {"amount": 90 if "amount" in CHANGES else 9}))
    if "more" in CHANGES:
        task.irrev_commit("refund", {"amount": 9})


def everything(task):
    print(task.id, tools := task.tools())
    print(task.llm_infer("call wire 5, then wire 500, then wire 50", tools=tools))
    print(task.llm_infer("call wire 50"))
    print("".join(task.llm_stream("two words")))
    attempt(task.llm_infer, "fail")
    print(task.llm_infer("fall back", model="broken").text)
    attempt(task.tool_invoke, "lookup", {"order": "missing"})
    attempt(task.tool_invoke, "lookup", {"order": "secret"})
    attempt(task.tool_invoke, "unlisted")
    for then in (None, None, "decline", "raise", "raise"):
        attempt(task.irrev_commit, "refund", {"amount": 1, "then": then}, key=f"{task.id} {then}")
    for _ in range(2):
        attempt(task.irrev_commit, "pay", {"amount": 600})
    attempt(task.appeal, "pay", {"amount": 13}, "it is owed")
    print(task.mem_entry("note"), task.mem_entry("nothing"), task.mem_write("draft", 1))
    print(task.checkpoint({"at": 1}), task.mem_write("draft", 2), task.restore())
    print(task.mem_entry("draft"), task.mem_entry("draft"))
    attempt(task.mem_write, "draft", 3, if_version=1)
    attempt(task.mem_read, "a*")
    with task.fork(goal="look", tools=["lookup"]) as child:
        print(child.id, child.tool_invoke("lookup", {"order": "A2"}))
        attempt(child.tool_invoke, "ticket")


def patient(task):
    while True:
        try:
            return print(task.irrev_commit("pay", {"amount": 700}))
        except hkos.ApprovalPending:
            time.sleep(0.05)


def scribble(task):
    for path in (Path("draft.txt"), Path("../outbox/letter.txt")):
        with path.open("a") as file:
            file.write("x")
        print(path.read_text())
    with suppress(OSError):
        print(Path("../shelf/book.txt").read_text())


async def together():
    async def nap(seconds):
        await task.tool_invoke("nap", {"seconds": seconds})
        woken.append(seconds)

    async with hkos.aconnect() as task:
        woken, naps = [], [0.9, 0, 0.45]
        await asyncio.gather(*map(nap, reversed(naps) if "reverse" in CHANGES else naps))
        print((await task.llm_infer(str(woken))).text)


if SCENE == "together":
    asyncio.run(together())
else:
    with hkos.connect(goal="a ticket" if "goal" in CHANGES else "") as running:
        globals()[SCENE](running)
