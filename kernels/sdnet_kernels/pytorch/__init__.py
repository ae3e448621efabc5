"""The torch back end, for processors and CUDA cards."""
