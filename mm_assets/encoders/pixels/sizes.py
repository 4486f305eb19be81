"""The steps of one image's pixel recipe, gathered stage by stage."""

from mm_assets.chat.media import MediaTokens
from mm_assets.encoders.interface import Grid, Sizing, Step
from mm_assets.errors import RowRejected

Size = tuple[int, int]
"""Width, then height."""


class Sizes:
    def __init__(self, width: int, height: int) -> None:
        self.current: Size = (width, height)
        self._stages = {"decoded": self.current}
        self._steps: list[Step] = []

    def add(self, stage: str, method: str, size: Size, fill: int = 0) -> None:
        if size != self.current:
            self._steps.append(Step(method, *size, fill))
        self._stages[stage] = self.current = size

    def require_ratio(self, limit: float) -> None:
        ratio = max(self.current) / min(self.current)
        if ratio > limit:
            width, height = self._stages["decoded"]
            raise RowRejected(
                "extreme_aspect_ratio",
                f"an image of {width}x{height} reaches a ratio of {ratio:.1f}; "
                f"max_aspect_ratio is {limit:g}",
            )

    def sizing(self, grid: Grid, merge_size: int, markup: str, pad: str) -> Sizing:
        """`markup` has one `pad` for each frame or tile."""
        positions = grid[0] * grid[1] * grid[2] // merge_size**2
        tokens = MediaTokens(markup, pad, (positions // grid[0],))
        return Sizing(tuple(self._steps), self._stages, grid, positions, tokens)
