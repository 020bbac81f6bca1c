"""Whole numbers that a file may give, as types that msgspec checks."""

from typing import Annotated

import msgspec

from kvplane.contract.settings import LARGEST_SETTING

Count = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_SETTING)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=LARGEST_SETTING)]
Priority = Annotated[int, msgspec.Meta(ge=-LARGEST_SETTING - 1, le=LARGEST_SETTING)]
