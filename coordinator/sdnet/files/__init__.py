"""Reading tensors from the containers that models come in. Nothing here knows what a network is."""
