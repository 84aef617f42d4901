"""An embedded engine in a process of its own. `backend.py` is the gateway's side, and `host.py` the engine's."""
