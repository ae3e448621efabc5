"""Reads the parameters, workflows, flags, job lines and API requests of other tools.

Each module has a table that says which fields sdnet follows and which cannot change a picture. Every other field is
reported in a warning or refused.
"""
