"""SIMD kernels that run the networks on a CPU, and Triton kernels that run GAT on a GPU.

A subclass of `GraphLayerStack` or `ReceptiveFieldNetwork` defines its network in plain torch. That definition is the
reference in the kernels' tests, and runs wherever no kernel applies.
"""
