"""What `hkos bench` runs."""
