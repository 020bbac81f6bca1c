"""The structures of step.h, step.c and operations.h, field for field."""

from ctypes import POINTER, Structure, c_char_p, c_float, c_int32, c_size_t, c_void_p

import torch

from kvplane.kernels import formats
from kvplane.kernels.formats import Code, Offset

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float8_e4m3fn: 3}
CODES = {Code.INT4: 1, Code.INT5: 2, Code.INT6: 3, Code.INT8: 4, Code.FP4: 5, Code.FP8: 6}
OFFSETS = {Offset.NONE: 0, Offset.ZERO_POINT: 1, Offset.MINIMUM: 2}
PLANES = ("codes", "high_bits", "scales", "minimums", "zero_points", "subscales", "subminimums")


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Build(Structure):
    _fields_ = (
        *_fields(c_char_p, "instruction_set byte_products"),
        *_fields(c_int32, "lanes tile_rows input_chunk strip max_head_size pairs"),
    )


class Buffer(Structure):
    _fields_ = (*_fields(c_void_p, "data"), *_fields(c_int32, "width stride sampled_only"))


class Format(Structure):
    _fields_ = _fields(c_int32, "code group scale_dtype subgroup offset")

    @classmethod
    def of(cls, format: formats.Format, padded_inputs: int) -> "Format":
        return cls(
            code=CODES[format.code],
            group=format.group or padded_inputs,
            scale_dtype=DTYPES[getattr(torch, format.scale_dtype)],
            subgroup=format.subgroup,
            offset=OFFSETS[format.offset],
        )


class Matrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "panels bias"),
        *_fields(c_int32, "dtype panel_count padded_inputs gated"),
        *_fields(c_size_t, "panel_bytes"),
        *_fields(Format, "format"),
    )


class Plane(Structure):
    _fields_ = (*_fields(c_void_p, "data"), *_fields(c_size_t, "row_bytes"))


class Planes(Structure):
    _fields_ = (*_fields(Plane * len(PLANES), "each"), *_fields(c_int32, "outputs"))


class Heads(Structure):
    _fields_ = _fields(c_int32, "query kv size")


class Norm(Structure):
    _fields_ = (*_fields(c_void_p, "weight"), *_fields(c_float, "epsilon"))


class Embed(Structure):
    _fields_ = (
        *_fields(POINTER(Buffer), "out"),
        *_fields(Matrix, "table"),
        *_fields(c_float, "scale"),
        *_fields(c_int32, "first_id"),
    )


class Rotations(Structure):
    _fields_ = (
        *_fields(POINTER(Buffer), "out"),
        *_fields(c_void_p, "frequencies"),
        *_fields(POINTER(c_int32), "axes"),
        *_fields(c_float, "scale"),
    )


class Project(Structure):
    _fields_ = (
        *_fields(POINTER(Buffer), "x out"),
        *_fields(Matrix, "matrix"),
        *_fields(Norm, "norm"),
        *_fields(c_int32, "first_column accumulate activation"),
    )


class Add(Structure):
    _fields_ = (*_fields(POINTER(Buffer), "x out"), *_fields(Norm, "norm"))


class Gate(Structure):
    _fields_ = (*_fields(POINTER(Buffer), "gate out"), *_fields(c_int32, "activation"))


class Scale(Structure):
    _fields_ = (*_fields(POINTER(Buffer), "out"), *_fields(c_float, "factor cap"))


class MeanSquare(Structure):
    _fields_ = (*_fields(POINTER(Buffer), "x out"), *_fields(c_int32, "size"))


class Normalise(Structure):
    _fields_ = (
        *_fields(POINTER(Buffer), "out mean_square"),
        *_fields(Norm, "norm"),
        *_fields(c_int32, "size"),
    )


class Routing(Structure):
    _fields_ = _fields(c_int32, "chosen sigmoid renormalise groups chosen_groups")


class Experts(Structure):
    _fields_ = (
        *_fields(POINTER(Buffer), "x logits out"),
        *_fields(POINTER(Matrix), "gate_up down"),
        *_fields(c_void_p, "choice_bias scales"),
        *_fields(Routing, "routing"),
        *_fields(Norm, "norm"),
        *_fields(c_int32, "count inner_width accumulate activation"),
    )


class Attend(Structure):
    _fields_ = (
        *_fields(POINTER(Buffer), "qkv out rotations"),
        *_fields(Heads, "heads"),
        *_fields(Norm, "query_norm key_norm value_norm"),
        *_fields(c_void_p, "sinks"),
        *_fields(c_float, "scale"),
        *_fields(c_float * 2, "cache_scales"),
        *_fields(c_int32, "layer group window borrows page_column bidirectional"),
    )


class Recur(Structure):
    _fields_ = (
        *_fields(POINTER(Buffer), "x out"),
        *_fields(c_void_p, "filters filter_bias rate step_bias skip"),
        *_fields(c_int32, "rule key_heads value_heads key_size value_size taps channels"),
        *_fields(c_int32, "first_line"),
    )


class KeepSampled(Structure):
    _fields_ = _fields(POINTER(Buffer), "x out")


KINDS: tuple[type[Structure], ...] = (
    Embed,
    Rotations,
    Project,
    Add,
    Gate,
    Scale,
    MeanSquare,
    Normalise,
    Experts,
    Attend,
    Recur,
    KeepSampled,
)
"""In the order of `enum kind`."""


class Operation(Structure):
    _fields_ = (*_fields(c_int32, "kind"), *_fields(c_void_p, "fields"))


class Step(Structure):
    _fields_ = (
        *_fields(c_void_p, "token_ids positions entries row_offsets table_offsets"),
        *_fields(
            c_void_p, "block_tables sampled state_tables checkpoints last_seen rotary_positions"
        ),
        *_fields(c_int32, "tokens rows groups samples state_blocks"),
        *_fields(c_void_p, "cache"),
        *_fields(c_size_t, "page_bytes"),
        *_fields(c_int32, "cache_dtype cache_layers cache_blocks block_size"),
        *_fields(c_void_p, "staged task_offsets workspaces experts_workspace"),
    )
