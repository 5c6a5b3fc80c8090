import json

import numpy as np
import pytest
from kit import convert, model, normal, weight

import trtamp
from trtamp.data.labels import read_labels
from trtamp.data.samples import read_samples
from trtamp.graph.model import Variable
from trtamp.options import DataOptions

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "good", "bad", "film", ",", '"', "very"]
ROWS = [[2, 4, 5, 7, 3], [2, 6, 8, 10, 6, 3], [2, 9, 5, 9, 7, 3]]
TEXTS = ["a good film", "bad, very bad", '"good" film']
CSV = 'text,label\na good film,1\n"bad, very bad",0\n"""good"" film",1\n'
TSV = 'a good film\t1\nbad, very bad\t0\n"good" film\t1\n'
JSONL = "".join(json.dumps({"label": label, "text": text}) + "\n" for text, label in zip(TEXTS, (1, 0, 1), strict=True))


@pytest.fixture
def read(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS) + "\n")
    (tmp_path / "tokenizer_config.json").write_text("{}")

    def read(name, text, settings="", names=("input_ids", "attention_mask"), shape=("batch", "tokens"), limit=None):
        if name:
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        inputs = [Variable(each, np.dtype("int64"), list(shape)) for each in names]
        return read_samples(
            tmp_path / name if name else text, inputs, limit, DataOptions(tokenizer=f"{tmp_path}{settings}")
        )

    return read


def rows(samples):
    return [row[row > 0].tolist() for batch in samples for row in batch.without_repeats(batch.feed["input_ids"])]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n\r\n")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", "Reviews,\n,\n" + CSV + ",\n"),
        ("a.csv", "Reviews\n" + CSV.replace("\n", ",\n")),
        ("a.csv", 'sep=;\n Text ; LABEL\na good film;1\nbad, very bad;0\n"""good"" film";1'),
        ("a.csv", ',review,label\n0,a good film,1.0\n1,"bad,\nvery bad",0.0\n2,"""good"" film",1.0\n'),
        ("a.tsv", TSV),
        ("a.txt", TSV),
        ("a.tsv", CSV.removeprefix("text,label\n")),
        ("a.tsv", "sentence\tlabel\n" + TSV.replace('"good" film', '"""good"" film"')),
        ("a.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\n")),
        ("a.json", "[\n" + JSONL.strip().replace("\n", ",\n") + "]"),
    ],
)
def test_a_table_as_people_save_it_gives_the_same_tokens_and_labels(read, name, text):
    samples = read(name, text)
    assert rows(samples) == ROWS
    assert read_labels(None, samples, False).tolist() == [1, 0, 1]


def test_lines_and_lists_are_texts(read):
    samples = read("a.txt", "\n\n".join(TEXTS))
    assert rows(samples) == rows(read(None, TEXTS)) == ROWS
    assert samples.name(2) == "a.txt, line 5" and read_labels(None, samples, False) is None


def test_each_call_is_padded_only_to_its_own_longest_text(read):
    samples = read(None, ["good", "a good film", "very " * 30])
    feed = next(iter(samples.split()[0])).feed
    assert feed["input_ids"].tolist() == [[2, 5, 3, 0, 0], ROWS[0]]
    assert feed["attention_mask"].tolist() == [[1, 1, 1, 0, 0], [1] * 5]
    assert samples.shapes["input_ids"][1] == (1, 32)
    assert samples.split()[0].digest == read(None, ["a good film", "good"]).digest


def test_without_a_mask_nothing_is_padded(read):
    assert [each.feed["input_ids"].tolist() for each in read(None, TEXTS, names=["input_ids"])] == [ROWS[:1], ROWS[1:]]


def test_fixed_shapes_and_a_maximum_length_are_kept(read):
    batches = list(read(None, ["good", *TEXTS[:2]], shape=(2, 5)))
    assert [each.feed["input_ids"].tolist() for each in batches] == [[[2, 5, 3, 0, 0], ROWS[0]], [[2, 6, 8, 10, 3]] * 2]
    assert [each.real for each in batches] == [2, 1]
    assert rows(read(None, TEXTS[:1], ",max-length=3")) == [[2, 4, 3]]


@pytest.mark.parametrize(
    ("header", "settings"),
    [("premise,hypothesis", ""), ("q,p", ",text=q,pair=p"), ("q,p", ",text=1,pair=2,header=yes")],
)
def test_pairs_get_their_segments_and_positions(read, header, settings):
    feed = read("a.csv", f"{header}\na film,bad\n", settings, ("input_ids", "token_type_ids", "position_ids")).one()
    assert [each[0].tolist() for each in feed.values()] == [[2, 4, 7, 3, 6, 3], [0, 0, 0, 0, 1, 1], list(range(6))]


def test_rows_are_drawn_from_across_the_file(read):
    samples = read("a.tsv", "a bad film\t0\n" * 50 + "a good film\t1\n" * 50, limit=4)
    assert read_labels(None, samples, True)[samples.positions].tolist() == [0, 0, 1, 1]
    assert [row[2] for row in rows(samples)] == [6, 6, 5, 5]


@pytest.mark.parametrize(
    ("name", "text", "settings", "message"),
    [
        ("a.csv", "text,label\nbad, very bad,0\n", "", "Line 2 .* 3 cells"),
        ("a.csv", "text\ngood\nbad, very bad\n", "", "Line 3 .* 2 cells"),
        ("a.csv", 'text,label\n"bad,0\ngood,1\n', "", "line 2"),
        ("a.csv", "title,body,stars\na film,very good,5\n", "", "which column.*text=1"),
        ("a.csv", "review\na good film\n", "", "header=yes"),
        ("a.csv", CSV, ",text=txt", "no column 'txt'"),
        ("a.csv", CSV + "Total,2\n", "", "Line 5 .* totals"),
        ("a.csv", CSV + ",1\n", "", "Line 5 .* no text"),
        ("a.csv", CSV.encode("utf-16"), "", "not UTF-8"),
        ("a.txt", "good".encode("utf-16-le"), "", "not UTF-8"),
        ("a.jsonl", JSONL + "{oops\n", "", "Line 4 .* not valid JSON"),
        ("a.txt", "\n \n", "", "no samples"),
        ("a.txt", "good", ",max-length=many", "max-length"),
        ("a.txt", "good", ",maxlength=8", "Did you mean 'max-length'"),
        ("a.txt", "good", "/vocab.txt", "not a tokenizer"),
    ],
)
def test_an_unclear_file_is_refused_with_its_cause(read, name, text, settings, message):
    with pytest.raises(trtamp.InputError, match=message):
        read(name, text, settings)


def test_an_input_that_text_cannot_fill_is_named(read):
    with pytest.raises(trtamp.InputError, match="decoder_input_ids"):
        read(None, TEXTS, names=("input_ids", "decoder_input_ids"))


@pytest.mark.usefixtures("read")
def test_text_compiles(tmp_path):
    source = model(
        "(int64[batch,tokens] input_ids) => (float[batch,tokens,32] y) "
        "{ e = Gather(table, input_ids)  y = MatMul(e, a) }",
        table=normal(len(WORDS), 32),
        a=weight(32, 32),
    )
    (tmp_path / "a.csv").write_text(CSV)
    result = convert(source, data=tmp_path / "a.csv", tokenizer=tmp_path, tolerance="sqnr=40")
    assert result.verification.passed and result.manifest.profiles[0]["input_ids"].max == (32, 6)


def test_an_input_with_no_batch_axis_takes_one_text_at_a_time(read):
    assert [each.feed["input_ids"].tolist() for each in read(None, TEXTS, shape=["tokens"])] == ROWS


def test_a_quote_far_down_a_data_sets_file_is_a_letter(read):
    samples = read("a.tsv", "a film\t1\n" * 300 + '"good film\t1\nbad film"\t0\n')
    assert rows(samples)[300:] == [[2, 9, 5, 7, 3], [2, 6, 7, 9, 3]]
