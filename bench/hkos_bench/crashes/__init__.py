"""`hkos bench crashes`: the kernel cut off again and again, in a simulator and for real."""
