"""Adapters for engines that are reached over HTTP."""
