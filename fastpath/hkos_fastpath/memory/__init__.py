"""The kernel's tier of memory: a cache of the ledger, and search over it."""
