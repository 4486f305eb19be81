import pytest

from mm_assets_tests.kit.corpus import png, reference, write_graph_shard, zebra_row
from mm_assets_tests.kit.project import CHESS_0, CHESS_1, MAZE, Project


@pytest.fixture(scope="session")
def built(tmp_path_factory, standin):
    """A store to read and not to change: three configs, an overlay, repeats and a reject."""
    project = Project(tmp_path_factory.mktemp("built"), standin)
    project.write(CHESS_0, [zebra_row(n, reasoning=1 + n % 3, size=(64, 96)) for n in range(6)])
    project.write(CHESS_1, [zebra_row(6, answer="")])
    first, second, third = (reference(f"reasoning_image_{n}") for n in (1, 2, 3))
    project.write(
        MAZE,
        [
            zebra_row(7, problem=0, reasoning=[png(1), png(1)]),
            zebra_row(8, problem=2, size=(150, 70)),
            zebra_row(9, reasoning=3, trace=f"Go <|im_end|>.{first}\n{second}Then.{third}"),
        ],
    )
    overlay = project.folder / "overlay"
    write_graph_shard(project.source, overlay, [zebra_row(10, reasoning=11), zebra_row(11)])
    project.build(overlay=overlay, precision="float32")
    return project
