"""A picture's record of how it was drawn: writing it, reading it, and turning it back into `Options`."""
