"""As codegen.py, for all or some cases of int8_layers.py: python codegen_int8.py CAPABILITY [CASE...]"""

import json
import re
import sys
from dataclasses import replace

from codegen import absent, kernels_of, report
from int8_layers import OTHERS, WIDE, backend_for, memory_for


def reports(target, case):
    node = (WIDE | OTHERS)[case]()
    for descriptors in (False, True) if case in WIDE and target.card.capability == 90 else (False,):
        backend = replace(backend_for(target, descriptors), chained=target.card.capability == 90)
        launch = backend.build(node, memory_for(backend, node, margin=case in OTHERS)[0])
        for kernel, constants in kernels_of([launch]).values():
            ptx = kernel.asm["ptx"]
            yield report(kernel, constants) | {
                "case": case,
                "fits": kernel.metadata.shared <= target.card.shared_memory,
                "integer_input": node.inputs[0].scale is not None,
                "products": sorted(set(re.findall(r"mma\S*\.(s32\.s8\.s8|f32\.f16\.f16)", ptx))),
                "byte_accesses": len(re.findall(r"(?:ld|st)\.global\.[bsu]8", ptx)),
            }


if __name__ == "__main__":
    target = absent(int(sys.argv[1]))
    print(json.dumps([kernel for case in sys.argv[2:] or WIDE | OTHERS for kernel in reports(target, case)]))
