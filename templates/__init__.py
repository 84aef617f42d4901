"""Jinja chat templates, as package data."""
