"""A way out of a sandbox that has no network: a port on its own loopback, served by us.

A relay listens there. It shares the sandbox's network and nothing else, so the image needs no program for
it, and nothing inside can see or end it. Its stdin and stdout carry the connections to the server.
"""
