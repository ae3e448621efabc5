"""Turns what earlier releases stored into the present formats. No other package knows the earlier formats."""
