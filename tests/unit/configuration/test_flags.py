"""How a command line is read: its launcher, llama.cpp's config.ini, and what flags amount to."""

import shlex
from pathlib import Path

import pytest

from proxy.llama import flags, settings
from proxy.llama.flags import CommandLine, Option, read_ini, split_options
from proxy.llama.help import parse_help


def line(args="", env=None, **ini):
    return CommandLine(["llama-server", *shlex.split(args)], env or {}, tuple(ini.items()))


@pytest.mark.parametrize(
    ("launcher", "program"),
    [
        ("llama serve", "llama"),
        ("numactl -m 0 /app/llama server", "/app/llama"),
        ("numactl -m 0 -C 0-7 taskset 0xff env A=1 ./fork", "./fork"),
        ("env -u A --unset B ./fork", "./fork"),
        ("python3 -m module", "module"),
        ("nice -n 5 sh start.sh", "start.sh"),
    ],
)
def test_the_launcher_ends_where_the_servers_flags_begin(launcher, program):
    command = CommandLine([*launcher.split(), "-m", "a.gguf"], {})
    assert (command.program, command.args) == (program, ["-m", "a.gguf"])


def test_flags_beat_variables_which_beat_config_ini():
    env = {"LLAMA_ARG_CTX_SIZE": "2"}
    commands = [line(c="1"), line("", env, c="1"), line("-c 3", env, c="1")]
    assert [command.number(flags.CONTEXT) for command in commands] == [1, 2, 3]
    assert line("--rpc c:3", {"LLAMA_ARG_RPC": "b:2"}, rpc="a:1").all_items(flags.RPC) == [
        *("a:1", "b:2", "c:3")
    ]
    assert line(LLAMA_ARG_CTX_SIZE="4").number(flags.CONTEXT) == 4


def test_only_the_shared_sections_of_config_ini_count(tmp_path):
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_bytes(
        b"np = 2 ; two\r\n# c = 1\r\n[ * ]\r\nnp=3\r\nkvu = on\r\n[qwen]\r\ndevice = ROCm0\r\n"
    )
    found = read_ini({"XDG_CONFIG_HOME": str(tmp_path)})
    assert found[-3:] == (("np", "3"), ("kvu", "on"), ("np", "2"))


@pytest.mark.parametrize(
    ("command", "count", "unified"),
    [
        (line(), 4, True),
        (line("--no-kv-unified"), 4, True),
        (line("-np 2"), 2, False),
        (line("-np 4 --kv-unified --no-kv-unified"), 4, False),
        (line("-np 4 -no-kvu --kv_unified"), 4, True),
        (line("-np 2", {"LLAMA_ARG_KV_UNIFIED": "1", "LLAMA_ARG_NO_KV_UNIFIED": ""}), 2, False),
        (line(parallel="3", **{"no-kv-unified": "false"}), 3, True),
    ],
)
def test_slots(command, count, unified):
    assert settings.slots(command) == settings.Slots(count, unified)


def test_extra_shards_are_weights_and_direct_io_has_two_spellings():
    command = line("-m a-00001-of-00002.gguf --ple b,c --shard d")
    assert command.weight_files(flags.MODEL)[1:] == [*map(Path, ["a-00002-of-00002.gguf", *"bcd"])]
    modes = ["--load-mode dio", "-dio", "-lm mmap", "-dio -ndio"]
    assert [settings.uses_direct_io(line(mode)) for mode in modes] == [True, True, False, False]


def test_whatever_is_not_known_to_be_harmless_counts_for_the_cache():
    harmless = (
        "-lm dio --n-cpu-ffn 2 -ctxcp 2 --cors-origins x --no-ui --no-reasoning-preserve -t 1"
    )
    env = {"LLAMA_ARG_N_GPU_LAYERS": "9", "LLAMA_API_KEY": "k", "GGML_VK_VISIBLE_DEVICES": "0"}
    assert line(harmless, env, threads="2", **{"api-key": "k"}).cache_settings() == []
    command = line("--brand_new 1 -ctk q8_0", {"LLAMA_ARG_ROPE_SCALE": "2"}, lora="a.gguf")
    assert [option.flag for option in command.cache_settings()] == [
        *("lora", "LLAMA_ARG_ROPE_SCALE", "--brand-new", "-ctk")
    ]


def test_a_negative_number_is_a_value():
    assert split_options(["x", "-n", "-1", "--jinja"]) == [
        *(Option("", ("x",)), Option("-n", ("-1",)), Option("--jinja", ()))
    ]


HELP = """\
-m,    --model FNAME                    model path
                                        (env: LLAMA_ARG_MODEL)
-c,    --ctx-size N                     size of the prompt context
-kvo,  --kv-offload, -nkvo, --no-kv-offload
                                        whether to offload
                                        - not a flag
--control-vector-layer-range START END
                                        layer range
"""


def test_help_gives_spellings_negations_variables_and_values():
    help = parse_help(HELP)
    offload = help.find("nkvo").flag
    assert (offload.spellings, offload.takes_value) == (("--kv-offload", "-kvo"), False)
    assert offload.negations == ("--no-kv-offload", "-nkvo")
    assert help.find("LLAMA_ARG_MODEL").flag.spellings == ("--model", "-m")
    assert help.find("control-vector-layer-range").value_count == 2
    assert parse_help("usage: vllm serve\n  --model MODEL  the model\n") is None
