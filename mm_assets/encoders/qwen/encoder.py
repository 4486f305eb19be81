"""Qwen3-VL's encoder: the tower and its mergers, giving what the language model takes in."""

from collections.abc import Sequence

from torch import Tensor

from mm_assets.conversation import Request
from mm_assets.encoders.interface import CODES
from mm_assets.encoders.qwen.tower.forward import Tower


class Qwen3VLEncoder(Tower):
    head_names = ("merger", "deepstack_merger_list.{}")

    def encode(self, prepared: Sequence[Tensor], requests: Sequence[Request]) -> dict[str, Tensor]:
        last, *taps = self.levels(prepared, requests)
        return {CODES: last, **{f"deepstack_{tap}": rows for tap, rows in enumerate(taps)}}
