"""Containers with no daemon: runc or crun over an overlay of unpacked layers."""
