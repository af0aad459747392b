"""How programs, steps, refusals and layouts look, in a notebook and in a terminal.

The HTML needs no JavaScript, and takes its colours from the page, whether light or dark. Nothing
here is loaded until something is shown.
"""
