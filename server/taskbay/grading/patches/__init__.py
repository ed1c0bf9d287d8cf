"""Tasks whose answer is a patch: the repository's set-up, capturing and applying, and running hidden tests.

All but `repository.py` needs only the standard library of Python 3.10, because exported tasks carry a copy.
"""
