"""From a call to its route: reading it, lowering it and asking the kernels."""
