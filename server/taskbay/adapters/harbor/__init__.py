"""Harbor task folders: Terminal-Bench 1 and 2, MiMo's twins and what `taskbay export` writes."""

from taskbay.adapters.harbor.adapter import HarborAdapter

ADAPTER = HarborAdapter
