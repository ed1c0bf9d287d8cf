"""Test suites that ship with taskbay, for the authors of adapters."""
