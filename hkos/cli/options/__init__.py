"""The options of the larger groups of commands. Every command loads these, so they stay light."""
