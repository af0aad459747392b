"""Targets, and one record for each instruction: its meaning, contract, layouts and text."""
