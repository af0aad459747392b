"""Proves or refutes that two programs compute the same, however the second was made.

A proof is the checker's: this package only guesses claims (`pairing`, `tracing`), and a poor guess
cannot prove anything false. It can fail, though, so a refutation rests on evidence of its own
(`evidence`, `hazards`).
"""

from tirsched.audit.verdict import verify

__all__ = ["verify"]
