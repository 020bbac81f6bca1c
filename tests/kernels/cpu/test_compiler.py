"""Building and caching the library. A one-line source stands in, to keep the builds short."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvplane.kernels.cpu import compiler
from kvplane.kernels.interface import KernelError

SOURCE = '__attribute__((visibility("default"))) int answer(void) { return %s; }'


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "SOURCE_FOLDER", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "answer.c").write_text(SOURCE % 1)
    return tmp_path / "answer.c"


def cached(source):
    return sorted((source.parent / "cache" / "kvplane").iterdir())


def test_the_second_load_does_not_build(source):
    compiler.load_library()
    [library] = cached(source)
    built = library.stat()
    assert compiler.load_library().answer() == 1
    assert (library.stat().st_ino, library.stat().st_mtime_ns) == (built.st_ino, built.st_mtime_ns)


def test_other_sources_or_flags_get_another_library(source):
    assert compiler.load_library().answer() == 1
    source.write_text(SOURCE % "ANSWER")
    assert [compiler.load_library([f"-DANSWER={n}"]).answer() for n in (2, 3)] == [2, 3]


def test_builds_at_the_same_time_leave_one_whole_library(source):
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(lambda _: compiler.load_library().answer(), range(6)))
    assert answers == [1] * 6
    assert len(cached(source)) == 1


def test_a_damaged_library_is_built_again(source, monkeypatch):
    compiler.load_library()
    damaged = source.parent / "other" / "kvplane" / cached(source)[0].name
    damaged.parent.mkdir(parents=True)
    damaged.touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(source.parent / "other"))
    assert compiler.load_library().answer() == 1
    assert damaged.stat().st_size > 0


def test_a_cache_that_cannot_be_written_is_done_without(source, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(source / "below a file"))
    assert compiler.load_library().answer() == 1


def test_a_failed_build_gives_the_compilers_words(source):
    source.write_text(SOURCE % "no_such_name")
    with pytest.raises(KernelError, match="no_such_name"):
        compiler.load_library()
    assert cached(source) == []
