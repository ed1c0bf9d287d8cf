"""A recording gateway between one episode's agent and the model's endpoint. Start at `gateway.py`."""
