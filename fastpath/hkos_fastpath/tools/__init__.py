"""Running tools in their sandboxes, and effects on the core's permits."""
