"""A plan as JSON. docs/reference/formats.md has the format."""

import dataclasses
import json
from typing import Any

import torch

from kvpass.kernels.interpreter import TorchCall, op_named
from kvpass.kernels.plan import Instruction, LayerKV, Plan, PositionTable, Var

_RECORDS = {kind.__name__: kind for kind in (Plan, Instruction, LayerKV, PositionTable)}
_TORCH_ENUMS = (torch.dtype, torch.layout, torch.memory_format)


def to_text(plan: Plan) -> bytes:
    return json.dumps(plan, default=_encode, separators=(",", ":")).encode()


def from_text(text: bytes) -> Any:
    return json.loads(text, object_hook=_decode)


def _encode(value: Any) -> dict[str, Any]:
    if isinstance(value, Var):
        return {"$slot": value.index}
    if isinstance(value, _TORCH_ENUMS):
        return {"$torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"$device": None}  # wherever the plan is bound
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, PositionTable):
        fields = {"slot": fields.pop("var"), **fields}
    if isinstance(value, Instruction):
        op = fields.pop("op")
        args, kwargs = (op.args, op.kwargs) if isinstance(op, TorchCall) else ([], vars(op))
        fields = {"op": op.name, "out": value.out, "args": args, "kwargs": kwargs} | fields
    return {"$record": type(value).__name__, **fields}


def _decode(fields: dict[str, Any]) -> Any:
    if "$slot" in fields:
        return Var(fields["$slot"])
    if "$torch" in fields:
        value = vars(torch)[fields["$torch"]]
        if not isinstance(value, _TORCH_ENUMS):
            raise ValueError(f"{fields['$torch']} is no dtype or layout")
        return value
    if "$device" in fields:
        return torch.device("cpu")
    if fields.get("$record") == "PositionTable":
        fields["var"] = fields.pop("slot")
    if fields.get("$record") == "Instruction":
        fields["op"] = op_named(fields["op"], fields.pop("args"), fields.pop("kwargs"))
    return _RECORDS[fields.pop("$record")](**fields) if "$record" in fields else fields
