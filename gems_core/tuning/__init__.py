"""Work ahead of a run: recording its calls, searching for tuning tables, and compiling kernels."""
