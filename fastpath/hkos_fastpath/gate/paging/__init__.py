"""Holds an agent's prompts to its context budget, without its knowing.

The agent sends its whole history each time, so the kernel stores no result: it shows the model a
stand-in, and answers a page-in from the request in hand. All this happens after the history has
been judged and before any call is, so it has no say in labels or verdicts.
"""
