"""Uses each call of its context, and prints what it is told."""

import sys

import hkos

with hkos.connect() as task:
    print(task.ctx.map("rules", sys.argv[1], ring=0))
    print(task.ctx.map("note", key="note"))
    print(task.ctx.map("log", "All is well. " * 99 + "The disk is full."))
    print(task.ctx.compact("log", 16, model="broken"))
    print(task.ctx.pin("note"), task.ctx.evict("log"), task.ctx.prefetch("log"))
    print(task.ctx.fault(["log", "note"]))
    print(task.llm_infer(context=True).text, task.llm_infer("Go on.", context=True).text)
    saved = task.ctx.snapshot()
    with task.fork(goal="look") as child:
        print(child.ctx.protect("note", 1), child.ctx.restore(saved), child.ctx.stats())
    for refused in (lambda: task.ctx.evict("rules"), lambda: task.llm_infer("fail", context=True)):
        try:
            refused()
        except hkos.KernelError as error:
            print(repr(error))
