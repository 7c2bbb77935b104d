"""Seeded operands, from which each operator makes its sample calls."""
