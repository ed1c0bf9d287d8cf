"""The music grader: how near the statistics of an ABC tune lie to those of human pieces.

An exported task carries these modules, so they import only the standard library and the rules
of `grading/` that it carries too.
"""
