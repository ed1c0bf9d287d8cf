"""Whose fault a failure is, and the graders that formats share: patches, reward scripts and judges.

`faults.py` and `procedure.py` need only the standard library, because exported tasks carry a copy.
"""
