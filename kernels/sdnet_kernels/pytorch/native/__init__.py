"""Kernels in C for quantised matrices on a processor, built for it by the system's compiler."""
