"""What the families of diffusion transformers share: a Qwen3 encoder, flow sampling, and three files or a folder."""
