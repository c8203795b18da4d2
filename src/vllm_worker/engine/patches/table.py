"""Every name in another package that the engine replaces, and every private one that it reads.

`replacing.replace` takes no name that is not here. The contract test checks each row against the
releases of vLLM. This module does not import vLLM.
"""

from vllm_worker.engine.patches.front_rows import FRONT_ROWS
from vllm_worker.engine.patches.rows import Patch, Purpose, Replaced

_MODEL_ROWS = [
    Patch(
        "tokenizer_label",
        Purpose.CORRECTNESS,
        "load a tokenizer that keeps a text as it is",
        [Replaced("vllm.tokenizers.hf:AutoTokenizer", "AutoTokenizer.from_pretrained(")],
    ),
]

PATCHES = {patch.id: patch for patch in (*_MODEL_ROWS, *FRONT_ROWS)}
