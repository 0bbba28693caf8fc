from dataclasses import replace

from trainsdc.injectors.families import FAMILIES, Output
from trainsdc.injectors.families.llama import LLAMA

QWEN3 = FAMILIES.add(
    "qwen3",
    replace(
        LLAMA,
        modules={**LLAMA.modules, "q_norm": Output("self_attn.q_norm"), "k_norm": Output("self_attn.k_norm")},
    ),
)
