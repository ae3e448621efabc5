"""The stages that a picture may go through. Each module here is loaded, so a new stage is one new file."""
