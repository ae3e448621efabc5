"""Reads what other tools write. Its tables say what is followed and what changes no picture. The rest is named."""
