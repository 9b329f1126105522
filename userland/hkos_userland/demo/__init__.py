"""The shop, its policy and its support agents, which `hkos demo` copies out and runs."""
