"""The code that the diffusion transformers (DiTs) share: the Qwen3 encoder, flow sampling and loading."""
