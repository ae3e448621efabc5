"""The OpenCL back end. docs/opencl.md describes its variants."""
