import pytest

import kvpass
from kvpass.cli import prompt_files
from kvpass.cli.prompt_files import read_corpus, read_json_lines, read_prompt

LINES = [
    '"One\u2028é"',
    '{"prompt": "Two", "id": 7}',
    '{"turns": ["Three", "x"]}',
    '[{"role": " User", "content": "4"}]',
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_files_read_as_clean_ones_however_they_were_saved(tmp_path, encoding, end):
    def saved(name, *lines):
        (tmp_path / name).write_bytes(end.join(lines).encode(encoding))
        return tmp_path / name

    entries = read_json_lines(saved("a.jsonl", "", LINES[0], " ", "\ufeff" + LINES[1], *LINES[2:], "", ""))
    assert [entry.prompt for entry in entries] == [
        "One\u2028é",
        "Two",
        "Three",
        [{"role": "user", "content": "4"}],
    ]
    assert [(entry.line, entry.id) for entry in entries[:2]] == [(2, None), (4, 7)]
    text = saved("a.txt", "", "  def é():", "", "    pass", "\t", "")
    assert read_prompt(text) == "  def é():\n\n    pass"
    assert read_corpus(text)[0].prompt == "  def é():\n    pass"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"plain words", "not JSON"),
        (b'"\\ud800"', "not JSON"),
        (b"[" * 5000, "not JSON"),
        (b'{"question": "Why?"}', "no prompt"),
        (b'{"prompt": 3}', "no prompt"),
        (b'{"messages": [{"role": "user"}]}', "each message"),
        ('"café"'.encode("cp1252"), "not UTF-8"),
        (b"\0\1\2", "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, cause):
    (path := tmp_path / "a.jsonl").write_bytes('"fine \ufffd"\r\n\r\n'.encode() + line)
    with pytest.raises(kvpass.KVPassError, match=rf"a\.jsonl, line 3: .*{cause}"):
        read_json_lines(path)


def test_a_file_that_is_missing_empty_or_too_large_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_files, "LARGEST_FILE", 9)
    (tmp_path / "empty").write_text("\ufeff \n")
    (tmp_path / "large").write_text("x" * 10)
    for name, cause in {
        "missing": "cannot be read",
        ".": "cannot be read",
        "empty": "is empty",
        "large": "larger",
    }.items():
        with pytest.raises(kvpass.KVPassError, match=cause):
            read_prompt(tmp_path / name)


def test_a_corpus_may_have_blank_rows_and_a_message_may_have_parts(tmp_path):
    parts = '[{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]'
    (path := tmp_path / "a.jsonl").write_text(f'{{"text": ""}}\n{{"text": " "}}\n{parts}')
    assert [entry.prompt for entry in read_corpus(path)] == [[{"role": "user", "content": "a\nb"}]]
    with pytest.raises(kvpass.KVPassError, match="line 1: the prompt is empty"):
        read_json_lines(path)
