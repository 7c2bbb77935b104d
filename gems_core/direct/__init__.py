"""Reaching the kernels without overrides: `gems.ops`, `prepare`, `explain` and the custom operators."""
