import os

import pytest

from kvplane.app.cli import main
from kvplane.app.cli.parser import Command, Menu, read
from kvplane.app.settings.flags import flag, settings
from kvplane.app.settings.kinds import Kind
from kvplane.common.errors import UserError
from support.flags import COMMANDS, flags_of
from support.needs import REPOSITORY

SECRET = "hunter2-hunter2"


@pytest.fixture
def parse(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def parse(line, file=None, **variables):
        monkeypatch.setattr(os, "environ", variables)
        words = line.split()
        if file is not None:
            (tmp_path / "k.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
            words += ["--config", "k.yaml"]
        return flags_of(words)

    return parse


def test_the_command_line_beats_the_environment_which_beats_the_file(parse):
    file = "port: 1\ngrpc-port: 2\nmax_num_seqs: 3\nkv-blocks: 4\n"
    variables = {"KVPLANE_PORT": "10", "KVPLANE_GRPC_PORT": "20", "KVPLANE_KV_BLOCKS": "bad"}
    args = parse("serve m --port 100 --num_gpu_blocks_override=400", file, **variables)
    assert (args.port, args.grpc_port, args.max_num_seqs, args.kv_blocks) == (100, 20, 3, 400)
    assert args.origins == {"--grpc-port": "KVPLANE_GRPC_PORT", "--max-num-seqs": "k.yaml, line 3"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_of_every_command_reads_its_variable(parse, name):
    """Two variables for one flag are refused by name, which shows that both were read."""
    command = COMMANDS[name]
    line = " ".join([name, *("x" for _, each in command.flags() if each.positional)])
    for spelling, declared in command.spellings().items():
        if not spelling.startswith("--") or declared.positional or spelling == "--config":
            continue
        variable = spelling[2:].replace("-", "_")
        with pytest.raises(UserError, match=f"{spelling} sets the same as KVPLANE_"):
            parse(line, **{f"KVPLANE_{variable.upper()}": "1", f"KVPLANE_{variable}": "1"})


def test_what_is_required_may_come_from_elsewhere(parse):
    args = parse("node", "model: m", KVPLANE_SCHEDULER="127.0.0.1:1\n")
    assert (args.model, args.scheduler) == ("m", "127.0.0.1:1")
    assert parse("serve typed", KVPLANE_MODEL="other").model == "typed"
    assert parse("serve --model typed", "model: other").model == "typed"
    with pytest.raises(UserError, match="required: MODEL"):
        parse("serve", KVPLANE_MODEL="")


def test_the_manuals_file_is_read(parse):
    manual = (REPOSITORY / "docs/configuration.md").read_text()
    args = parse("serve", manual.split("```")[1].removeprefix("yaml"))
    assert (args.served_model_name, args.max_model_len) == (("smol", "default"), 8192)
    assert args.override_generation_config == {"temperature": 0.5}


def test_the_environment_may_name_the_file(parse, tmp_path):
    (tmp_path / "other.yaml").write_text("port: 5")
    assert parse("scheduler", KVPLANE_CONFIG="other.yaml").port == 5
    assert parse("scheduler", "port: 6", KVPLANE_CONFIG="other.yaml").port == 6


def test_switches_go_both_ways(parse):
    file = "enable-prefix-caching: false\nfair-shares: Yes\nno-scheduler-reserve-full-isl: true"

    def switches(args):
        return args.enable_prefix_caching, args.fair_shares, args.scheduler_reserve_full_isl

    assert switches(parse("serve m", file)) == (False, True, False)
    undo = {"KVPLANE_ENABLE_PREFIX_CACHING": "1", "KVPLANE_NO_SCHEDULER_RESERVE_FULL_ISL": "0"}
    assert switches(parse("serve m --no-fair-shares", file, **undo)) == (True, False, True)


def test_true_stands_for_a_flag_without_its_optional_value(parse):
    assert parse("serve m", "hf-token: true").hf_token == parse("serve m --hf-token").hf_token
    assert parse("serve m", "hf-token: hf_x").hf_token == "hf_x"


def test_a_list_replaces_the_one_beneath_it(parse):
    file = "stop: [a, 'no']"
    assert parse("generate m p", file).stop == ("a", "no")
    assert parse("generate m p", file, KVPLANE_STOP='["b", "c"]').stop == ("b", "c")
    assert parse("generate m p", file, KVPLANE_STOP="[END]").stop == ("[END]",)
    assert parse("generate m p --stop d", file).stop == ("d",)


@pytest.mark.parametrize(
    "file",
    [
        "revision: 0123\nport: 80",
        "---\n# ours\n--revision: '0123'\nPORT: \"80\"  # HTTP\nhost:\n",
        '{"revision": "0123", "port": 80}',
        "revision: 0123\r\nport: 80\r\n".encode("utf-16"),
    ],
)
def test_a_file_is_read_as_it_was_meant(parse, file):
    args = parse("serve m", file)
    assert (args.revision, args.port, args.host) == ("0123", 80, "127.0.0.1")


def test_the_variables_of_kubernetes_services_are_passed_over(parse, capsys):
    link = "tcp://10.0.0.1:80"
    names = ["KVPLANE_PORT", "KVPLANE_GRPC_PORT", "KVPLANE_SCHEDULER_PORT", "KVPLANE_PORT_80_TCP"]
    args = parse("serve m", "port: 1", **dict.fromkeys(names, link), KVPLANE_SERVICE_PORT="80")
    assert (args.port, args.grpc_port, capsys.readouterr().err) == (1, 50051, "")


def test_a_misspelt_variable_gets_a_warning(parse, capsys):
    parse("serve m", KVPLANE_MAX_NUM_SEQ="1", KVPLANE_SCHEDULER="for another command")
    warning = "kvplane: KVPLANE_MAX_NUM_SEQ sets no flag. The nearest is --max-num-seqs.\n"
    assert capsys.readouterr().err == warning


def test_a_flag_and_its_alias_are_one_in_each_source(parse):
    assert parse("serve m", "kv-blocks: 1", KVPLANE_NUM_GPU_BLOCKS_OVERRIDE="2").kv_blocks == 2
    with pytest.raises(UserError, match="line 2: --num-gpu-blocks-override sets the same as"):
        parse("serve m", "kv-blocks: 1\nnum-gpu-blocks-override: 2")


def test_on_the_command_line_the_last_use_of_a_flag_counts(parse):
    args = parse("serve m --port 1 --port 2 --fair-shares --no-fair-shares --api-key a --api-key b")
    assert (args.port, args.fair_shares, args.api_key) == (2, False, ("a", "b"))


def test_replay_changes_only_what_is_given():
    given = main.parse(["replay", "--tenant-weights", "a=2", "--no-enable-prefix-caching"])
    assert given.policy.given.keys() == {"tenant_weights", "fair_shares"}
    assert given.limits.given == {"enable_prefix_caching": False}
    assert given.queue.given == {}


@pytest.mark.parametrize(
    ("file", "variables", "complaint"),
    [
        (None, {"KVPLANE_PORT": "http"}, "KVPLANE_PORT: --port: 'http' is not a whole number"),
        (None, {"KVPLANE_FAIR_SHARES": "maybe"}, "--fair-shares: 'maybe' is not true or false"),
        (None, {"KVPLANE_DB": ""}, "KVPLANE_DB: --db is empty"),
        (None, {"KVPLANE_API_KEY_FILE": ""}, "--api-key-file is empty"),
        (None, {"KVPLANE_SSL_CA_CERTS": ""}, "--ssl-ca-certs is empty"),
        (None, {"KVPLANE_CONFIG": "nothing.yaml"}, "Cannot read nothing.yaml"),
        ("\nscheduling-policy: lifo", {}, "lifo in k.yaml, line 2 (choose from"),
        ("prot: 1", {}, "not supported: --prot in k.yaml, line 1 (the nearest is --port)"),
        ("scheduler: h:1", {}, "a flag of another command"),
        ("help: true", {}, "not supported: --help"),
        ("port: 1\nport: 2", {}, "line 2: --port sets the same as k.yaml, line 1"),
        ("port: [1, 2]", {}, "give one value"),
        ("config: k.yaml", {}, "cannot stand in a config file"),
        ("port: 1\n---\nport: 2", {}, "line 1 to 2: this is not valid YAML"),
        ("port: &a [*a]", {}, "other than plain YAML"),
        (f"db:{SECRET}", {}, "not a YAML mapping"),
        (f"port: 1\ndb: *{SECRET}", {}, "line 2: this is not valid YAML"),
        (f"db: '{SECRET}\nport: 1", {}, "not valid YAML"),
        (f"db={SECRET}: 1", {}, "line 1: this does not start with a flag's name"),
        (f"dbb: {SECRET}", {}, "the nearest is --db"),
    ],
)
def test_a_bad_value_is_named_by_its_place(parse, file, variables, complaint):
    with pytest.raises(UserError) as refusal:
        parse("serve m", file, **variables)
    assert complaint in str(refusal.value)
    assert SECRET not in str(refusal.value)


def test_a_bad_secret_is_not_shown(monkeypatch):
    @settings
    class Strict:
        api_key: int | None = flag(Kind("KEY", int, "a number"), "digits only")

    monkeypatch.setenv("VLLM_API_KEY", SECRET)
    with pytest.raises(UserError, match="VLLM_API_KEY: --api-key: the value is not") as refusal:
        read(Menu("", {"strict": Command("", Strict)}), ["strict"])
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(
    "line",
    [
        f"--api-key {SECRET} serve m",
        f"serve m --api_key=a {SECRET}",
        f"serve m --api-key -{SECRET}",
    ],
)
def test_a_misplaced_key_is_not_shown(parse, line):
    with pytest.raises(UserError, match=r"\*\*\*|^--api-key goes after") as refusal:
        parse(line)
    assert SECRET not in str(refusal.value)


def test_a_later_error_says_where_its_flag_came_from(monkeypatch, capsys):
    monkeypatch.setenv("KVPLANE_DB", "audit.db")
    assert main.run(["explain", "cmpl-1"]) == 2
    assert capsys.readouterr().err.endswith(" --db comes from KVPLANE_DB.\n")
