"""Sandboxes on the nodes of a Ray cluster.

A placement group reserves each sandbox's CPU and memory, and costs no process. One actor on each node
(`actor.py`) runs all of this server's sandboxes there, with that node's own provider.

There is no warm pool, and a sandbox ends with its server, so a later one cannot grade in it. Images stay on
each node until `taskbay clean --sandbox ray`. `--cache-size` does not reach them, and Ray counts no disk.
"""
