from tokenway.backends.contract import GREEDY, ask

__all__ = ["GREEDY", "ask"]
