"""Looks after the log from outside the core: snapshots, witnesses, retention, erasure, backups.

Whatever here changes what the log means is first declared to the core, and so is on record.
"""
