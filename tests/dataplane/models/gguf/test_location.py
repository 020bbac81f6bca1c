"""Which file a name means, in a folder and on the hub."""

import json
import shutil

import pytest

from kvplane.app.cli.main import parse, run
from kvplane.app.processes.preparing import fetch
from kvplane.common.errors import UserError
from kvplane.dataplane.models.gguf.location import find_gguf
from kvplane.dataplane.models.gguf.table import is_gguf, read_table
from kvplane.dataplane.models.weights.hub import Hub
from kvplane.dataplane.models.weights.source import fetch_model
from kvplane.dataplane.runner.options import ModelOptions
from kvplane.dataplane.text.tokenizer import Tokenizer
from support.hub import COMMIT, hub_serving

PARTS = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
NAMES = [
    *("m-F16.gguf", "m-BF16.gguf", "m.q4_k_m.gguf", "m-Q6_K.gguf", "m-Q6_K_L.gguf"),
    *("m-Q4_0.gguf", "other-Q4_0.gguf", "mmproj-m-F16.gguf", "m-imatrix.gguf", *PARTS),
]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "repository/Q8_0").mkdir(parents=True)
    return tmp_path / "repository"


@pytest.fixture
def crowded(folder):
    for name in NAMES:
        (folder / name).touch()
    return folder


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with hub_serving(folder, tmp_path / "cache", monkeypatch) as server:
        yield server


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize(
    ("choice", "names"),
    [
        (":Q4_K_M", ["m.q4_k_m.gguf"]),
        (":f16", ["m-F16.gguf"]),
        (":Q6_K", ["m-Q6_K.gguf"]),
        (":Q8_0", PARTS),
        ("/other-Q4_0.gguf", ["other-Q4_0.gguf"]),
        (f"/{PARTS[1]}", PARTS),
    ],
)
def test_a_type_or_a_file_is_chosen(crowded, on_hub, choice, names):
    found = find_gguf(f"{'owner/model' if on_hub else crowded}{choice}", None, Hub(), ())
    assert found.names == names if on_hub else found.paths == [crowded / name for name in names]


@pytest.mark.usefixtures("hub", "crowded")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/model", r"models: Q8_0/m-Q8_0-00001-of-00002.gguf, m-BF16.*owner/model:Q4_K_M"),
        ("owner/model:Q4_0", "models of Q4_0: m-Q4_0.gguf, other-Q4_0.gguf. Choose"),
        ("owner/model:Q5_K_M", "no GGUF file for Q5_K_M. Choose one of these: .*m-Q6_K.gguf"),
        ("owner/model/typo.gguf", "no GGUF file for typo.gguf"),
        ("owner/typo:Q4_0", "does not offer it"),
        ("owner/gated:F16", "is gated.*HF_TOKEN"),
        ("./typo.gguf", "There is no file ./typo.gguf"),
        ("typo.gguf", "There is no file typo.gguf"),
    ],
)
def test_a_name_that_means_no_one_model_is_explained(name, message):
    with pytest.raises(UserError, match=message):
        fetch_model(name)


@pytest.mark.parametrize("name", ["owner/model", "owner/model:Q4_K_M", "owner/model/m-Q4_K_M.gguf"])
def test_one_file_is_downloaded_and_the_cache_then_suffices(tiny, hub, folder, name):
    path = tiny.write(folder / "m-Q4_K_M.gguf")
    (folder / "mmproj-F16.gguf").touch()
    (folder / "config.json").write_text("{}")
    assert fetch_model(name).revision == COMMIT
    assert hub.served == {path.name}
    hub.peeked.clear()
    table = read_table(fetch_model(name).folder)
    assert not hub.peeked
    hub.shutdown()
    hub.server_close()
    offline = fetch_model(name)
    assert (offline.revision, read_table(offline.folder)) == (COMMIT, table)
    with pytest.raises(UserError, match="cannot be downloaded"):
        fetch_model("owner/model:Q8_0")


@pytest.mark.parametrize(
    ("metadata", "flags", "message"),
    [
        ({"general.architecture": "qwen35"}, [], "qwen35 of owner/model/m.gguf"),
        ({"tokenizer.ggml.pre": "bloom"}, [], "--tokenizer"),
        ({"llama.block_count": 3}, [], "lacks the tensor"),
        ({}, ["-tp", "5"], "--tensor-parallel-size"),
    ],
)
def test_a_file_is_refused_before_its_download(tiny, hub, folder, metadata, flags, message):
    tiny.changed(metadata).write(folder / "m.gguf")
    with pytest.raises(UserError, match=message):
        fetch(parse(["serve", "owner/model", *flags]).model)
    assert (hub.peeked, hub.served) == ({"m.gguf"}, set())


def test_fit_a_tokenizer_and_dummy_weights_need_only_the_header(tiny, hub, folder, capsys):
    tiny.write(folder / "m.gguf")
    assert run(["fit", "owner/model", "--memory", "1GiB", "--json"]) == 0
    stored = sum(data.nbytes for data, _ in tiny.tensors.values())
    assert stored < json.loads(capsys.readouterr().out)["weight_bytes"] < 1.03 * stored
    flags = ["--load-format", "dummy", "--tokenizer", "owner/gated/m.gguf", "--hf-token", "let-in"]
    source = fetch(parse(["serve", "owner/model", *flags]).model)
    assert source.revision == "dummy"
    assert Tokenizer(source.tokenizer_folder).encode("<|user|>") == [2]
    assert not hub.served


def test_a_split_model_needs_all_its_parts(tiny, hub, folder):
    tiny.write(folder / "Q8_0/m.gguf", split_max_tensors=8, small_first_shard=True)
    parts = sorted(folder.glob("*/*.gguf"))
    for name in ("owner/model", str(folder), str(parts[2])):
        table = read_table(fetch_model(name).folder)
        assert len(table) == len(tiny.tensors)
        assert len({entry.path for entry in table.values()}) == len(parts) - 1 > 1
    assert len(hub.served) == len(parts)
    parts[1].replace(parts[2])
    with pytest.raises(UserError, match=f"{parts[1].name} is missing"):
        fetch_model(str(folder))
    shutil.copy(parts[2], parts[1])
    with pytest.raises(UserError, match=f"{parts[2].name} is not named as the part that it is"):
        fetch_model(str(folder))


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("on_hub", [False, True])
def test_safetensors_are_preferred_unless_the_flag_says_gguf(tiny, tiny_model, folder, on_hub):
    name = "owner/model" if on_hub else str(folder)
    only_gguf = ModelOptions(load_format="gguf")
    shutil.copytree(tiny_model, folder, dirs_exist_ok=True)
    tiny.write(folder / "m.gguf")
    assert not is_gguf(fetch_model(name).folder)
    assert is_gguf(fetch_model(name, options=only_gguf).folder)
    with pytest.raises(UserError, match=r"--load-format is gguf, but .* has no GGUF file"):
        fetch_model(str(tiny_model), options=only_gguf)


def test_the_revision_follows_the_content_and_not_the_name(tiny, tmp_path):
    data, kind = tiny.tensors["output.weight"]
    other = tiny.changed(tensors={"output.weight": (data[::-1].copy(), kind)})
    paths = tiny.write(tmp_path / "a.gguf"), tiny.write(tmp_path / "b"), other.write(tmp_path / "c")
    first, same, different = (fetch_model(str(path)).revision for path in paths)
    assert first == same != different
