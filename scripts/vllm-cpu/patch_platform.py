"""Let x86 use the Triton-free CPU model runner that vLLM ships for ARM and POWER, and the AVX2 kernels on any CPU."""

import sys
import sysconfig
from pathlib import Path

CHANGES = {
    "if cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON:": "if False:  # x86 without Triton",
    "return not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86": "return not HAS_TRITON  # x86 too",
    "            if torch.cpu._is_avx512_supported():\n": "            if False:  # only AVX2 kernels are built\n",
}

path = Path(sysconfig.get_path("purelib"), "vllm/platforms/cpu.py")
text = path.read_text()
for old, new in CHANGES.items():
    if text.count(old) != 1 and new not in text:
        sys.exit(f"{path} does not hold `{old}` exactly once. Install into a new environment, or update this script.")
    text = text.replace(old, new)
path.write_text(text)
