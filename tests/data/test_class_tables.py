import pytest

from crispseg.data.class_tables import find_class_tables, load_class_table, read_class_table
from crispseg.utils.errors import InputError
from tests.data.helpers import write_file

NAMES = ["background", "Straße", "traffic light 2"]
COLORS = [(0, 0, 0), (128, 64, 128), (250, 170, 30)]


def format_rows(template, header=""):
    rows = (
        template.format(id=label, name=name, r=r, g=g, b=b, hex=f"#{r:02x}{g:02x}{b:02x}")
        for label, (name, (r, g, b)) in enumerate(zip(NAMES, COLORS, strict=True))
    )
    return header + "\n".join(rows) + "\n"


TABLES = {
    "names": ("txt", format_rows("{name}"), False, False),
    "roboflow": ("csv", format_rows("{id}, {name}", "Pixel Value, Class\n"), True, False),
    "class_dict": ("csv", format_rows("{name},{r}, {g}, {b}, 1", "name,r,g,b,class_11\n"), False, True),
    "cvat": ("txt", format_rows("{name}:{r},{g},{b}::", "# label:color_rgb:parts:actions\n"), False, True),
    "no_header": ("csv", format_rows("{id},{name},{r},{g},{b}"), True, True),
    "name_first": ("csv", format_rows("{name},{id}"), True, False),
    "hex": ("csv", format_rows("{hex},{name}"), False, True),
    "colon": ("txt", format_rows("{id}: {name}"), True, False),
    "spaces": ("txt", format_rows("{id} {name}"), True, False),
    "label_colors": ("txt", format_rows("{r} {g} {b}\t{name}"), False, True),
    "own_heading": ("csv", format_rows("{name},{r},{g},{b}", "species,R,G,B\n"), False, True),
    "quoted_color": ("csv", format_rows('{id},{name},"({r}, {g}, {b})"', "label,name,color\n"), True, True),
    "yaml": ("yaml", format_rows("  {id}: {name}", "nc: 3\nnames:\n"), True, False),
    "yaml_list": ("yaml", format_rows("- {name}", "names:\n"), False, False),
    "json": ("json", "{" + format_rows('"{name}": [{r}, {g}, {b}],')[:-2] + "}", False, True),
    "records": (
        "json",
        "[" + format_rows('{{"id": {id}, "name": "{name}", "color": "{hex}"}},')[:-2] + "]",
        True,
        True,
    ),
}
ENCODERS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.encode("utf-16"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "blank_lines": lambda text: ("\n" + text.replace("\n", "  \n\n")).encode(),
}
REFORMATTERS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", "  ,  "),
    "excel": lambda text: "sep=;\n" + text.replace(",", ";").replace("\n", ";;\n") + ";;;\n",
    "fenced": lambda text: f"```csv\n{text}```\n",
    "title": lambda text: "Classes of the street set\n\n" + text,
}


def assert_table(path, has_values, has_colors):
    rows = read_class_table(path).rows
    assert [row.name for row in rows] == NAMES
    assert [row.value for row in rows] == ([0, 1, 2] if has_values else [None] * 3)
    assert [row.color for row in rows] == (COLORS if has_colors else [None] * 3)


@pytest.mark.parametrize("encoding", ENCODERS)
@pytest.mark.parametrize("table_format", TABLES)
def test_read_class_table_ignores_encoding(tmp_path, table_format, encoding):
    suffix, text, *flags = TABLES[table_format]
    assert_table(write_file(tmp_path / f"classes.{suffix}", ENCODERS[encoding](text)), *flags)


@pytest.mark.parametrize("reformatting", REFORMATTERS)
@pytest.mark.parametrize("table_format", ["roboflow", "class_dict", "no_header", "name_first", "hex"])
def test_read_class_table_ignores_delimiters_and_titles(tmp_path, table_format, reformatting):
    _, text, *flags = TABLES[table_format]
    assert_table(write_file(tmp_path / "classes.csv", REFORMATTERS[reformatting](text)), *flags)


@pytest.mark.parametrize("separator", [";", " , ", " "])
def test_read_class_table_accepts_cvat_color_separators(tmp_path, separator):
    assert_table(write_file(tmp_path / "labelmap.txt", TABLES["cvat"][1].replace(",", separator)), False, True)


@pytest.mark.parametrize(
    "names",
    [
        ["tooth 1", "tooth 2", "gum 3"],
        ["road", "route 66", "tv/monitor"],
        ["0", "1", "2"],
        ["person, individual", "car, auto"],
    ],
)
def test_read_class_table_keeps_numbers_and_commas_in_names(tmp_path, names):
    assert [row.name for row in read_class_table(write_file(tmp_path / "classes.txt", "\n".join(names))).rows] == names


def test_read_class_table_keeps_yaml_names_as_strings(tmp_path):
    rows = read_class_table(write_file(tmp_path / "data.yaml", "names: [no, on, 007]")).rows
    assert [row.name for row in rows] == ["no", "on", "007"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("classes.csv", "id,name\n1,a\n1,b", "value 1 to 2 classes"),
        ("classes.csv", "id,name\n1,a\n,b", "not 'b'"),
        ("classes.csv", "id,name\nx,a", "got 'x'"),
        ("classes.csv", "name,r,g,b\na,0,0,300", "0 to 255"),
        ("classes.csv", "name,r,g,b\na,0,0", "expected a color"),
        ("classes.csv", "id,name\n#DIV/0!,a\n1,b", "got '#DIV/0!'"),
        ("classes.csv", "r,g,b\n0,0,0", "has no name"),
        ("classes.csv", "name,r,g,b\na,0,0,0\nb", "not 'b'"),
        ("labelmap.txt", "a:0,0,0::\nb:1,2,3::\nc,4,5,6", "got 'c,4,5,6'"),
        ("classes.csv", "id,name\n", "lists no class"),
        ("classes.json", '["a", ', "not valid JSON"),
        ("classes.yaml", "names: [a, b", "not valid YAML"),
    ],
)
def test_read_class_table_error_names_file_and_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_class_table(write_file(tmp_path / name, text))


def test_find_class_tables_skips_similarly_named_files(tmp_path):
    files = {
        "labels.csv": "file,label\na.jpg,cat",
        "args.yaml": "classes: null\nepochs: 3",
        "a_label.txt": "0 0.1 1e-05 0.2 0.2 0.3 0.1",
        "labels.json": '{"images": [], "annotations": []}',
    }
    assert find_class_tables([write_file(tmp_path / name, text) for name, text in files.items()], lambda _: False) == []


def test_load_class_table_accepts_inline_classes():
    assert load_class_table("a, b").rows == load_class_table(["a", "b"]).rows
    assert [(row.name, row.value) for row in load_class_table({255: "b", 0: "a"}).rows] == [("a", 0), ("b", 255)]
    with pytest.raises(InputError, match="does not exist"):
        load_class_table("missing.csv")


def test_find_class_tables_normalizes_line_endings_and_unicode(tmp_path):
    (tmp_path / "data.yaml").write_bytes("path: .\rnames:\r  0: cafe\u0301\r  1: road\r".encode())
    (table,) = find_class_tables([tmp_path / "data.yaml"], lambda _: False)
    assert [row.name for row in table.rows] == ["caf\u00e9", "road"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.json", '["a", null, "c"]'),
        ("classes.json", '{"0": "a", "1": "", "2": "c"}'),
        ("classes.json", '[{"id": 0, "name": "a"}, {"id": 1, "name": null}, {"id": 2, "name": "c"}]'),
        ("data.yaml", "names: [a, null, c]"),
        ("data.yaml", "names:\n  0: a\n  1:\n  2: c"),
        ("data.yaml", "names:\n- a\n- ~\n- c"),
        ("classes.csv", "id,name\n0,a\n1,\n2,c"),
        ("labelmap.txt", "a:0,0,0::\n:9,9,9::\nc:0,9,0::"),
    ],
)
def test_read_class_table_numbers_missing_names(tmp_path, name, text):
    assert [row.name for row in read_class_table(write_file(tmp_path / name, text)).rows] == ["a", "class 1", "c"]


@pytest.mark.parametrize("text", ["background,0,0::\ncat:1,2,3::\ndog:4,5,6::", ",0,0::\n,2,3::"])
def test_damaged_first_cvat_row_is_not_skipped(tmp_path, text):
    (tmp_path / "labelmap.txt").write_text(text)
    with pytest.raises(InputError, match="expected a line such as"):
        read_class_table(tmp_path / "labelmap.txt")
