"""The structures of step.h and step.c, field for field."""

from ctypes import POINTER, Structure, c_char_p, c_float, c_int32, c_void_p
from enum import IntEnum

import torch

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float8_e4m3fn: 3}


class Kind(IntEnum):
    EMBED = 0
    ROTATIONS = 1
    PROJECT = 2
    ADD = 3
    ATTEND = 4
    KEEP_SAMPLED = 5


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Build(Structure):
    _fields_ = (
        *_fields(c_char_p, "instruction_set"),
        *_fields(c_int32, "lanes tile_rows input_chunk max_head_size pairs"),
    )


class Buffer(Structure):
    _fields_ = (*_fields(c_void_p, "data"), *_fields(c_int32, "width stride sampled_only"))


class Matrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "panels bias"),
        *_fields(c_int32, "dtype panel_count padded_inputs gated"),
    )


class Heads(Structure):
    _fields_ = _fields(c_int32, "query kv size")


class Norm(Structure):
    _fields_ = (*_fields(c_void_p, "weight"), *_fields(c_float, "epsilon"))


class Operation(Structure):
    _fields_ = (
        *_fields(c_int32, "kind"),
        *_fields(POINTER(Buffer), "x out rotations"),
        *_fields(Matrix, "matrix"),
        *_fields(Norm, "norm key_norm"),
        *_fields(c_void_p, "frequencies"),
        *_fields(c_float, "scale"),
        *_fields(c_float * 2, "cache_scales"),
        *_fields(c_int32, "first_id accumulate activation layer group window"),
        *_fields(Heads, "heads"),
    )


class Step(Structure):
    _fields_ = (
        *_fields(c_void_p, "token_ids positions entries row_offsets table_offsets"),
        *_fields(c_void_p, "block_tables sampled"),
        *_fields(c_int32, "tokens rows groups samples"),
        *_fields(c_void_p, "cache"),
        *_fields(c_int32, "cache_dtype cache_blocks block_size"),
        *_fields(c_void_p, "staged task_offsets workspaces"),
    )
