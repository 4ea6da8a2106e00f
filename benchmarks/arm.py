"""Check that the explicitly vectorized kernels compile for 64-bit Arm: `python -m benchmarks.arm`.

Each network's kernel is compiled for the host, LLVM retargets its IR to AArch64, and the NEON multiply-add
instructions are counted. Nothing is executed on Arm.
"""

import os
import re
import tempfile

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"]:  # cached kernels keep no LLVM code
        import numpy as np
        from llvmlite import binding

        from influence.models.batch import EgoBatch
        from influence.models.graph.gat import GAT
        from influence.models.graph.gcn import GCN
        from influence.models.graph.pscn import PSCN
        from influence.models.kernels import gat_kernel, gated, gcn_kernel, pscn_kernel
        from influence.models.tabular.gated_learner import create_initial_weights
        from influence.preprocessing.ego import EgoInputs, EgoNetworks

        ones = np.ones(1, np.float32)
        rows = np.zeros(1, np.int64)
        inputs = EgoInputs(EgoNetworks.allocate_empty(1, 4), np.zeros((1, 2)), np.zeros((1, 2)))
        for network_class in (GAT, GCN, PSCN):
            network_class(inputs.input_width).backpropagate(EgoBatch(inputs, rows), ones, ones, ones)
        gated.compute_gated_logits(create_initial_weights(ones[None], seed=0), ones[None])

        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        target_machine = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(opt=3)
        for kernel in (gat_kernel.run_gat, gcn_kernel.run_gcn, pscn_kernel.run_pscn, gated._run_gated_kernel):
            llvm_ir = re.sub(r"^target (triple|datalayout) .*", "", *kernel.inspect_llvm().values(), flags=re.M)
            assembly = target_machine.emit_assembly(binding.parse_assembly(llvm_ir))
            print(f"{kernel.__module__}: {len(re.findall(r'fmla.v', assembly)):,} NEON multiply-adds")
