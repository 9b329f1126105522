"""`hkos up`: starts the kernel's processes, and restarts those that die."""
