"""How a SWE task's tests run, and what their output proves. Standard library only: exports carry a copy."""
