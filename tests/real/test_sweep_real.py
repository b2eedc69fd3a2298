"""Sweeps on the real llama-server, held against its own log."""

import re
import statistics

import pytest

from tests.support.sweeping import QUICK, configure, results_folder, rows, sweep


def logged(log, pattern):
    """The numbers of each reply but the warm-up."""
    return [tuple(map(float, found)) for found in re.findall(pattern, log, re.MULTILINE)][1:]


def log_of(dealer, row):
    return (results_folder(dealer) / row["log"]).read_text()


def test_draft_length_and_threads(dealer, llama_server, models):
    command = (
        f"{llama_server} -m {models}/smol-q8.gguf -md {models}/smol-q4.gguf --device none -c 512 "
        "--spec-type draft-simple --spec-draft-p-min 0 --spec-draft-n-max 1 -t 1 --poll 0"
    )
    configure(dealer, {"smol": {"cmd": command}})
    variants = "'--spec-draft-n-max 3 --threads 1' '--spec-draft-n-max 1 --threads 2'"
    sweep(dealer, f"smol {QUICK} --tokens 10 --prompt 'Count to ten.' --vary {variants}")

    found = rows(dealer)
    speeds = [float(row["output_tok_s_mean"]) for row in found]
    assert len(speeds) == 3 and speeds == sorted(speeds, reverse=True)
    for row in found:
        log = log_of(dealer, row)
        assert f"n_threads = {2 if 'threads 2' in row['variant'] else 1} " in log
        prefills = logged(log, r"prompt eval time = +([\d.]+) ms / +(\d+) tokens")
        outputs = logged(log, r"  eval time = +([\d.]+) ms / +(\d+) tokens")
        drafts = logged(log, r"\( *(\d+) accepted / +(\d+) generated\)")
        assert [tokens for _, tokens in outputs] == [10, 10]
        assert prefills[0][1] == prefills[1][1] > 20  # the whole prompt, each time
        accepted, drafted = map(sum, zip(*drafts, strict=True))
        expected = {
            "prefill_tok_s": 1000 * sum(n for _, n in prefills) / sum(ms for ms, _ in prefills),
            "output_tok_s_mean": 1000 * 18 / sum(ms for ms, _ in outputs),
            "output_tok_s_median": statistics.median(9000 / ms for ms, _ in outputs),
            "acceptance": accepted / drafted,
            "accepted_length": 18 / (18 - accepted),
        }
        assert {name: float(row[name]) for name in expected} == pytest.approx(expected, rel=2e-3)
        assert int(row["resident_mib"]) > int(row["anonymous_mib"]) + 100  # the mapped weights
        assert (row["output_varies"], row["gpu_layers"]) == ("no", "0")
    lengths = {"n-max 3" in row["variant"]: float(row["accepted_length"]) for row in found}
    assert lengths[True] > lengths[False]


def test_groups_through_the_proxy(dealer, llama_server, models, rpc_cards):
    groups = {
        "solo": {"cards": rpc_cards[:1], "split": "none"},
        "pair": {"cards": [rpc_cards[3], rpc_cards[2]], "split": "layer"},
    }
    command = f"{llama_server} -m {models}/tiny-llama.gguf -c 256 -t 1 --no-warmup"
    config = configure(dealer, {"tiny": {"cmd": command, "groups": ["solo"]}}, groups=groups)
    dealer.start(config)
    output = sweep(dealer, f"tiny {QUICK} --tokens 3 --prompt Hi --groups solo pair")

    assert "through the proxy" in output
    found = {row["group"]: row for row in rows(dealer)}
    assert found.keys() == groups.keys()
    for name, row in found.items():
        log = log_of(dealer, row)
        assert set(re.findall(r"RPC\d\[(\S+)\] model buffer", log)) == set(groups[name]["cards"])
        assert f"offloaded {row['gpu_layers']}/{row['total_layers']} layers" in log
        assert (row["status"], row["all_layers_on_gpu"]) == ("ok", "yes")
        assert row["pipelining"] == ("yes" if "pipeline parallelism enabled" in log else "no")
    assert dealer.run("check", "-c", results_folder(dealer) / "winner.yaml").returncode == 0


def test_a_cpu_variant_has_no_layers_on_a_machine_with_cards(
    dealer, old_llama_server, models, vulkan_env
):
    command = f"{old_llama_server} -m {models}/tiny-llama.gguf --device none -c 256 -t 1"
    configure(dealer, {"tiny": {"cmd": command}})
    dealer.env |= vulkan_env
    sweep(dealer, f"tiny {QUICK} --tokens 3 --prompt Hi")
    (row,) = rows(dealer)
    assert "Vulkan0" in log_of(dealer, row)
    assert (row["gpu_layers"], row["total_layers"], row["all_layers_on_gpu"]) == ("0", "7", "no")


def test_a_prefill_group_on_rpc_cards(dealer, llama_server, models, rpc_cards):
    groups = {"solo": {"cards": rpc_cards[:1]}, "pair": {"cards": rpc_cards[2:], "split": "layer"}}
    groups["other"] = {"cards": rpc_cards[1:2]}
    prefill = {"groups": ["other", {"group": "pair", "args": "-ctk bf16"}], "min_tokens": 200}
    command = f"{llama_server} -m {models}/tiny-qwen35.gguf -c 512 -t 1 --no-warmup"
    model = {"cmd": command, "groups": ["solo"], "prefill": prefill}
    configure(dealer, {"tiny": model}, groups=groups)
    output = sweep(dealer, f"tiny {QUICK} --tokens 3 --prompt Hi")

    (row,) = rows(dealer)
    assert f"offloaded {row['gpu_layers']}/{row['total_layers']} layers" in log_of(dealer, row)
    assert re.search(r"Prefill on other (pays|does not pay).*: 200 tokens take .* on solo", output)
    assert "Prefill on pair does not work" in output  # its cache has another type
    assert not list(results_folder(dealer).rglob("*.bin"))


def test_a_model_from_a_folder_is_swept_where_it_fits(dealer, llama_server, models, rpc_cards):
    (folder := dealer.folder / "found").mkdir()
    (folder / "tiny.gguf").symlink_to(models / "tiny-llama.gguf")
    folders = [{"path": str(folder), "cmd": f"{llama_server} -c 256 -t 1 --no-warmup"}]
    configure(dealer, {}, folders=folders, cards={card: {"vram": "1GiB"} for card in rpc_cards})
    sweep(dealer, f"tiny {QUICK} --tokens 3 --prompt Hi --vary -ub 64")
    first, second = rows(dealer)
    assert first["status"] == second["status"] == "ok"
    assert first["cards"] == second["cards"] and first["cards"].lstrip("'") in rpc_cards


def test_the_binary_tells_flags_and_their_spellings(dealer, llama_server, models):
    command = f"{llama_server} -m {models}/tiny-llama.gguf --device none -t 1 --swa-full"
    configure(dealer, {"tiny": {"cmd": command}})
    listed = sweep(dealer, "tiny --dry-run --vary --threads 1 unset --swa-full")
    assert listed.count("--alias tiny") == 4 and " -t 1" not in listed
    for words, message in {
        "--thread 2": "did you mean --threads?",
        "--threads 1,2,4": "put spaces between them",
        "--threads": "--threads lacks its value",
        "--swa-full on off": "--swa-full takes no value",
        "-t 1 --threads 2": "--threads is varied twice",
    }.items():
        assert message in sweep(dealer, f"tiny --vary {words}", status=1)
