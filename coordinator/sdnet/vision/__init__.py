"""Detectors: small networks that find faces, poses, depth, lines and backgrounds in a picture.

ONNX Runtime runs them on the coordinator's processor. Each takes a Pillow image in 8-bit RGB.
"""
