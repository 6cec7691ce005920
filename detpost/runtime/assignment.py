"""Which of a graph's nodes a provider took, and what the rest cost."""

import re
from collections import Counter

from msgspec import Struct

_HEAVY = re.compile("Conv|MatMul|Gemm|Einsum|Attention")
_QUANTISED = re.compile("Integer|uantize|QLinear|QGemm")
# ONNX Runtime keeps arithmetic on shapes on the CPU on purpose. It is a few bytes, and no fault.
_SHAPE_ARITHMETIC = re.compile(
    "Shape|Size|Gather(ND)?|Concat|Slice|Split|(S|Uns)queeze|Reshape|Expand|Identity|Cast|ConstantOfShape|Range|Tile"
    "|Add|Sub|Mul|Div|Mod|Neg|Floor|Ceil|Sqrt|Pow|Min|Max|Reduce(Min|Max|Prod)|Equal|Less|Greater|Not|And|Or|Where"
)


class Assignment(Struct, frozen=True):
    """The number of nodes of each operator that a provider took, and that were left to ONNX Runtime's CPU provider."""

    provider: str  # its title
    taken: Counter[str]
    on_cpu: Counter[str]

    @property
    def belongs_on_cpu(self) -> bool:
        """Whether the CPU does most of the work anyway, so that the provider would only add copies."""
        if not self.taken:
            return bool(self.on_cpu)
        return _heavy(self.on_cpu) > _heavy(self.taken)

    def shortfall(self) -> str | None:
        """Describe the work that stays on the CPU, if it matters."""
        left = Counter({name: count for name, count in self.on_cpu.items() if not _SHAPE_ARITHMETIC.fullmatch(name)})
        if not left and not self.belongs_on_cpu:
            return None
        named = ", ".join(f"{count} {name}" for name, count in (left or self.on_cpu).most_common(3))
        if not self.taken:
            return f"{self.provider} can run none of this model's nodes ({named})"
        kind = "quantised model" if any(map(_QUANTISED.search, left)) else "model"
        total = self.taken.total() + self.on_cpu.total()
        text = f"{self.provider} cannot run {left.total()} of this {kind}'s {total} nodes ({named})"
        heavy = _heavy(left)
        if heavy:
            text += f", among them {heavy} of its {heavy + _heavy(self.taken)} convolutions and products"
        return text


def _heavy(nodes: Counter[str]) -> int:
    return sum(count for name, count in nodes.items() if _HEAVY.search(name))
