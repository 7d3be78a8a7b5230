import pytest

from tvmrun import config
from tvmrun.errors import Error


def read(tmp_path, content):
    path = tmp_path / "my settings.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return config.read(path)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text = "version = 1\n\nthreads = 2\ncpus = [0, 1]\n"
    assert read(tmp_path, text.replace("\n", "\r\n").encode("utf-8-sig")) == read(tmp_path, text)
    assert read(tmp_path, text).cpus == [0, 1]


def test_compile_paths_are_relative_to_the_file(tmp_path):
    text = '[compile]\nsample = "x.npz"\nshapes."input.1" = [1, 3]\nconstants = { k = 5, axes = [0, 1] }'
    assert read(tmp_path, text).compile_options() == {
        "sample": tmp_path / "x.npz",
        "shapes": {"input.1": (1, 3)},
        "constants": {"k": 5, "axes": [0, 1]},
    }


def test_a_choice_may_be_in_any_letter_case(tmp_path):
    assert read(tmp_path, "[preprocess]\nresize = 'CROP'").preprocess.resize == "crop"


MISTAKES = [
    ("thread = 2", "unknown key 'thread'; did you mean 'threads'"),
    ("Threads = 2", "did you mean 'threads'"),
    ("[compiler]", "did you mean 'compile'"),
    ("[compile]\nshape = {}", "unknown key 'compile.shape'; did you mean 'shapes'"),
    ("[compile]\nspin = 2", "belongs above the first table"),
    ("sample = 'x.npz'", r"belongs under \[compile\]"),
    ("path = '/elsewhere'", "unknown key 'path'"),
    ("zzz = 1", "the keys here are bind, compile"),
    ("threads = 'two'", "Expected `int`, got `str` - at `threads`"),
    ("[preprocess]\nresize = 'squash'", "preprocess.resize cannot be 'squash'; choose among .*crop"),
    ("compile = 3", "at `compile`"),
    ("version = 2\nfuture = 1", "upgrade tvmrun"),
    ('version = "1"', "got `str` - at `version`"),
    ("threads = ", "not valid TOML"),
    ("threads = 2".encode("utf-16"), "save the config as UTF-8"),
    ("cpus = " + "[" * 5000, "nests too deeply"),
    ("#" * (5 << 20), "too large"),
]


@pytest.mark.parametrize(("content", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_named_with_its_file(tmp_path, content, message):
    with pytest.raises(Error, match=message) as refusal:
        read(tmp_path, content)
    assert "my settings.toml" in str(refusal.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(Error, match="No such file"):
        config.read(tmp_path / "absent.toml")
