"""Beam wiring. The work that it wires up is in the stages."""
