"""`allowed_hosts`: a sandbox with no network reaches them through a proxy of ours, behind its door."""
