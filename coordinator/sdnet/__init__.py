"""Stable Diffusion across the devices you already own."""
