"""Reading the log, with the kernel up or down."""
