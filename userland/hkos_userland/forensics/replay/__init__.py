"""Decides recorded calls again: under the policy that was in force, or under another.

`calls` reads what was asked out of each record. A `World` is the core's own state machines, and
judges such a call by their `decide`. `again` has one world that follows the log. `otherwise` sets a
second beside it, which has another policy and follows its own verdicts.
"""
