"""The settings in force, the overrides and their gate, and routing each call to a kernel or to stock."""
