"""Running a graph on one device."""
