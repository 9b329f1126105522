"""Answering a program from the log, for `hkos audit replay TASK -- COMMAND`.

The doors, the gate and the launcher are the real ones. Behind the gate there is no core, no model
and no tool, and so nothing that could cause an effect or write a record.

    steps     a call, and a recorded call with its answer
    tape      makes steps of a task's records
    player    which step answers a call, when, and where the program diverged
    models    the gate's model calls, from the tape, with `streams`
    parts     all its other calls
    stage     puts the gate together
"""
