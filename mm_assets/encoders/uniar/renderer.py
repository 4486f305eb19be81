"""UniAR's rows: plain ChatML, as its inference uses, whatever template the checkpoint has."""

from collections.abc import Sequence

from mm_assets.chat.labels import Draft, Scaffold
from mm_assets.chat.vocabulary import Vocabulary
from mm_assets.encoders.interface import Rendered, Sizing
from mm_assets.encoders.qwen.family import IMAGE, IMAGE_PAD, VISION_START
from mm_assets.sources.records import Picture, Text, Trajectory

IMAGE_GEN = "<image_gen>"


class ChatMLRenderer:
    def __init__(
        self, vocabulary: Vocabulary, merge_size: int, marker_format: str, system_prompt: str | None
    ) -> None:
        self._vocabulary = vocabulary
        self._merge_size = merge_size
        self._marker_format = marker_format
        self._system = (Text(system_prompt),) if system_prompt else ()

    def render(self, trajectory: Trajectory, sizings: Sequence[Sizing]) -> Rendered:
        draft = Draft(self._vocabulary)
        if self._system:
            self._add_turn(draft, "system", self._system, sizings)
        self._add_turn(draft, "user", trajectory.user, sizings)
        self._add_turn(draft, "assistant", trajectory.assistant, sizings)
        return draft.finish()

    def _add_turn(
        self, draft: Draft, role: str, events: Sequence[Text | Picture], sizings: Sequence[Sizing]
    ) -> None:
        draft.markup(f"<|im_start|>{role}\n")
        if role == "assistant":
            draft.end_prefix()
        for event in events:
            if isinstance(event, Text):
                draft.text(event.text)
                continue
            sizing = sizings[event.index]
            if role == "assistant":
                self._add_marker(draft, sizing)
            draft.image(Scaffold(IMAGE, IMAGE_PAD, sizing.positions, supervised=(VISION_START,)))
        draft.markup("<|im_end|>\n")

    def _add_marker(self, draft: Draft, sizing: Sizing) -> None:
        height, width = (side // self._merge_size for side in sizing.grid[1:])
        before, _, after = self._marker_format.format(height=height, width=width).partition(
            IMAGE_GEN
        )
        draft.text(before)
        draft.markup(IMAGE_GEN)
        draft.text(after)
