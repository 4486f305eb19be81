import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mm_assets.errors import SettingsError, ShardError
from mm_assets_tests.kit.corpus import ANSWER, IMAGE_CELL, QUESTION, TRACE, write_shard, zebra_row
from mm_assets_tests.kit.validation import open_source, reasons, results, samples

ROWS = [zebra_row(seed, answer=str(40 + seed)) for seed in range(3)]
DRAWN = "reasoning_image_1"
PICTURES = [row[DRAWN]["bytes"] for row in ROWS]
PATHS = [f"images/{number}.png" for number in range(3)]


@pytest.fixture
def clean(tmp_path):
    return write_shard(tmp_path / "clean.parquet", ROWS)


@pytest.fixture
def rewrite(tmp_path, clean):
    """Saves the clean shard again with other values or names, beside its picture files."""
    (tmp_path / "images").mkdir()
    for path, data in zip(PATHS, PICTURES, strict=True):
        (tmp_path / path).write_bytes(data)

    def save(values=(), names=(), **options):
        table = pq.read_table(clean)
        columns = dict(zip(table.column_names, table.columns, strict=True)) | dict(values)
        table = pa.table(list(columns.values()), [dict(names).get(n, n) for n in columns])
        pq.write_table(table, tmp_path / "other.parquet", **options)
        return tmp_path / "other.parquet"

    return save


def questions(kind):
    return pa.array([row[QUESTION] for row in ROWS], kind)


MIXED = [{"bytes": PICTURES[0]}, {"path": PATHS[1]}, {"bytes": PICTURES[2], "path": "/gone.png"}]
FORMS = {
    "large_string": {QUESTION: questions(pa.large_string())},
    "string_view": {QUESTION: questions(pa.string_view())},
    "binary text": {QUESTION: questions(pa.binary())},
    "dictionary": {QUESTION: questions(pa.string()).dictionary_encode()},
    "integer answer": {ANSWER: pa.array([40, 41, 42])},
    "float answer": {ANSWER: pa.array([40.0, 41.0, 42.0])},
    "extra columns": {"id": pa.array([1, 2, 3]), "reasoning_image_boxes": pa.array([[1]] * 3)},
    "unused image column": {"reasoning_image_2": pa.array([float("nan"), None, None])},
    "binary image": {DRAWN: pa.array(PICTURES, pa.large_binary())},
    "path": {DRAWN: pa.array(PATHS)},
    "windows path": {DRAWN: pa.array([p.replace("/", "\\") for p in PATHS]).dictionary_encode()},
    "struct with a path": {DRAWN: pa.array([{"path": path} for path in PATHS], IMAGE_CELL)},
    "struct with either": {DRAWN: pa.array(MIXED, IMAGE_CELL)},
}


@pytest.mark.parametrize("form", FORMS)
def test_other_types_give_the_same_samples(clean, rewrite, form):
    assert samples(results(rewrite(FORMS[form]))) == samples(results(clean))


def test_letter_case_and_stray_spaces_in_names_do_not_count(clean, rewrite):
    names = {
        QUESTION: "\ufeffquestion",
        TRACE: " TEXT  Reasoning trace",
        DRAWN: "Reasoning_Image_1 ",
    }
    assert samples(results(rewrite(names=names))) == samples(results(clean))


def test_the_columns_setting_maps_other_names_and_a_missing_one_suggests_it(clean, rewrite):
    other = rewrite(names={ANSWER: "final_answer", DRAWN: "sketch.png"})
    with pytest.raises(
        ShardError, match=r"no column 'Final Answer'.*\{answer = \"final_answer\"\}"
    ):
        results(other)
    columns = {"answer": "final_answer", DRAWN: "sketch.png"}
    assert samples(results(other, columns=columns)) == samples(results(clean))


def test_two_columns_for_one_key_are_ambiguous_until_one_is_named(clean, rewrite):
    other = rewrite({"question": pa.array(["a", "b", "c"])})
    with pytest.raises(ShardError, match="'Question', 'question', and each could be its question"):
        results(other)
    assert samples(results(other, columns={"question": QUESTION})) == samples(results(clean))


def test_a_mapping_the_wrong_way_round_is_refused(clean):
    with pytest.raises(SettingsError, match="has the key 'problem'"):
        open_source(clean, columns={"problem": "question"})


@pytest.mark.parametrize("column", [ANSWER, DRAWN])
def test_a_list_column_fails_the_shard(rewrite, column):
    with pytest.raises(ShardError, match=f"holds list<.*> in the column '{column}'"):
        results(rewrite({column: pa.array([["a"]] * 3)}))


def test_text_that_is_not_utf8_and_a_nan_answer_reject_their_rows_alone(rewrite):
    text = pa.array([b"fine", b"caf\xe9", b"fine"]).view(pa.string())
    other = rewrite({QUESTION: text, ANSWER: pa.array([0.0, 1.0, float("nan")])})
    assert reasons(results(other)) == [None, "invalid_text", "empty_text"]


def test_only_a_path_without_bytes_makes_a_shard_depend_on_files(rewrite):
    def depends(cells):
        source = open_source(rewrite({DRAWN: pa.array(cells, IMAGE_CELL)}))
        return source.inspect("other.parquet").pictures_sha256 is not None

    assert depends(MIXED)
    assert not depends([{"bytes": PICTURES[0], "path": PATHS[0]}, None, None])


@pytest.mark.parametrize(
    ("kind", "typed"),
    [
        (pa.float64(), ["12345678901", "0.0000001", "-2.5"]),
        (pa.float64(), ["0", "6.022e+23", "1e-30"]),
        (pa.float32(), ["0.1", "100", "16777216"]),
        (pa.decimal128(38, 18), ["0", "42", "0.000000000000000001"]),
        (pa.decimal128(38, 0), ["100", "-7", "1" * 37 + "0"]),
    ],
)
def test_a_number_reads_as_a_person_would_type_it(rewrite, kind, typed):
    found = results(rewrite({ANSWER: pa.array(typed).cast(kind)}))
    assert [
        row.conversation.messages[1].parts[-1].rpartition("Answer: ")[2] for row in found
    ] == typed


def test_a_missing_image_names_the_column_that_its_key_is_mapped_to(clean):
    assert results(clean, columns={"problem_image_1": "imgae"})[0].detail == (
        "problem_image_1 (which columns maps to 'imgae'): the column is absent, null or empty"
    )


@pytest.mark.parametrize("scheme", ["s3", "simplecache::s3"])
def test_a_signed_url_is_not_remembered(tmp_path, rewrite, scheme):
    shard = rewrite({DRAWN: pa.array([*PATHS[:2], f"{scheme}://b/a.png?Signature=hunter2"])})
    assert reasons(results(shard)) == [None, None, "unsafe_image_path"]
    open_source(shard, tmp_path / "memo").inspect(shard.name)
    kept = b"".join(path.read_bytes() for path in (tmp_path / "memo").rglob("*") if path.is_file())
    assert PATHS[0].encode() in kept
    assert b"hunter2" not in kept
