"""Finds, downloads and reads the files that models come in. Nothing here knows what a network is."""
