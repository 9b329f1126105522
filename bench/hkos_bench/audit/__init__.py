"""`hkos bench audit`."""
