"""The context that is listed before a load, against what the real llama-server then reports."""

import pytest

from tests.support.dealer import eventually

FLAGS = [
    "",
    "-c 0 -np 2",
    "-np 2",
    "-np 2 --fit off",
    "--kv-unified-per-slot 512",
    "--kv-unified-per-slot 512 -np 2 -c 4096",
    "--kv-unified-per-slot 4096 -np 2 -c 4096",
    "-c 1000",
    "-c 4096 -np 3",
    "-c 1025 -np 5",
    "-c 4096 -np 3 -kvu",
    "-c 4096 -no-kvu",
    "-c 4096 -np 2 -kvu -no-kvu",
    "-c 40000",
    "-c 40000 -np 2",
    "-c 40000 --rope-scaling yarn --rope-scale 2 --yarn-orig-ctx 32768",
    "-c 40000 --override-kv llama.context_length=int:65536",
    "--override-kv llama.context_length=int:3000",
]


@pytest.mark.parametrize(
    ("build", "cases"),
    [("llama_server", FLAGS), ("old_llama_server", FLAGS[:3])],
    ids=["today", "9222"],
)
def test_the_listed_context_is_the_real_one(dealer, request, models, build, cases):
    tiny = f"{request.getfixturevalue(build)} -m {models}/tiny-llama.gguf -t 1 --no-warmup"
    configured = {f"m{n}": {"groups": ["only"], "cmd": f"{tiny} {f}"} for n, f in enumerate(cases)}
    dealer.start({"groups": {"only": {"cards": ["CPU0"]}}, "models": configured})
    listed = [entry["context_length"] for entry in dealer.get("/v1/models").json()["data"]]
    real = []
    for name in configured:
        dealer.post("/models/load", {"model": name})
        eventually(lambda name=name: name in dealer.loaded())
        props = dealer.get(f"/props?model={name}").json()
        real.append(props["default_generation_settings"]["n_ctx"])
    assert dict(zip(cases, listed, strict=True)) == dict(zip(cases, real, strict=True))
