"""`hkos audit`."""
