"""`hkos bench memory`."""
