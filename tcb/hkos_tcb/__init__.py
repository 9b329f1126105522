"""The trusted core: capabilities, the memory ledger, admission and the audit log."""
