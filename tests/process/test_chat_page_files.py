"""Where the chat page's files come from, and that nothing else comes with them."""

import json
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.support.dealer import STANDIN, is_alive

FILES = {
    "/": '<script type="module" src="./_app/immutable/bundle.Ab1-_.js"></script>',
    "/_app/immutable/bundle.Ab1-_.js": 'import("./chunks/pdf.js");fetch(`${b}/_app/version.json`)',
    "/_app/immutable/chunks/pdf.js": 'css("../assets/a.css");fetch("/props")',
    "/_app/immutable/assets/a.css": "src:url(font.woff2)",
    "/_app/immutable/assets/font.woff2": "a font",
    "/_app/version.json": "{}",
    "/pwa-64x64.png": "only the service worker names this",
}
SERVICE_WORKER = {"/sw.js": 'precache([{url:"pwa-64x64.png"}])'}


def install(dealer, files, folder="bin"):
    """Returns a model whose llama-server has these files."""
    place = dealer.folder / folder
    place.mkdir(exist_ok=True)
    (place / "files").write_text(json.dumps(files))
    command = shlex.join([sys.executable, str(STANDIN.with_name("page_server.py"))])
    (place / "llama-server").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (place / "llama-server").chmod(0o755)
    return {"cmd": f"{place}/llama-server -m a.gguf", "env": {"PAGE_FILES": str(place / "files")}}


def starts(dealer, folder="bin"):
    path = dealer.folder / folder / "starts"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def test_the_files_need_no_key_and_nothing_else_opens(dealer):
    model = install(dealer, FILES | SERVICE_WORKER)
    model["cmd"] = f"env -u ROCR_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES=1 {model['cmd']}"
    model["env"] |= {"LLAMA_ARG_MODEL": "a.gguf", "MTMD_BACKEND_DEVICE": "CUDA0"}
    dealer.start({"api_keys": ["open-sesame"], "models": {"a": model, "b.json": model}})
    assert not starts(dealer)
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda path: dealer.get(path, headers={}), FILES))
    assert [reply.data.decode() for reply in replies] == list(FILES.values())
    assert "Access-Control-Allow-Origin" not in replies[0].headers
    zipped = dealer.get("/", headers={"Accept-Encoding": "gzip"})
    assert (zipped.headers["Content-Encoding"], zipped.data.decode()) == ("gzip", FILES["/"])

    for path in ("/sw.js", "/nothing.js", "/_app/../config.json"):
        assert dealer.get(path, headers={}).json()["error"]["code"] == 404
    for path in ("/props", "/v1/models/b.json", "/upstream/a/bundle.js", "/models/sse"):
        assert dealer.get(path, headers={}).status == 401
    assert dealer.get("/nothing").json()["error"]["code"] == 404
    assert dealer.get("/v1/models/b.json").json()["id"] == "b.json"

    (start,) = starts(dealer)
    assert not is_alive(start["pid"])
    assert "-m" not in start["argv"]
    # A projector's card is masked here, and llama-server exits if it cannot find that card.
    assert not {"LLAMA_ARG_MODEL", "MTMD_BACKEND_DEVICE"} & start["env"].keys()
    assert start["env"]["CUDA_VISIBLE_DEVICES"] == start["env"]["ROCR_VISIBLE_DEVICES"] == "-1"


def test_the_files_are_kept_until_the_binary_changes(dealer):
    dealer.start({"models": {"a": install(dealer, {"/": "old"})}})
    known = {"If-None-Match": dealer.get("/").headers["ETag"]}
    assert dealer.get("/", headers=known).status == 304
    assert len(starts(dealer)) == 1
    install(dealer, {"/": "new"})
    assert dealer.get("/", headers=known).data == b"new"
    (dealer.folder / "bin" / "libllama-server.so").write_text("rebuilt, unlike the program")
    dealer.get("/")
    assert len(starts(dealer)) == 3


def test_without_a_page_the_root_leads_to_the_status_page(dealer):
    wrapper = install(dealer, FILES, "wrapper")
    wrapper["cmd"] = wrapper["cmd"].removesuffix(" -m a.gguf")  # so it brings its own model
    models = {"bare": install(dealer, {}, "bare"), "wrapper": wrapper}
    dealer.start({"models": models})
    for _ in range(2):
        reply = dealer.get("/", redirect=False)
        assert (reply.status, reply.headers["Location"]) == (302, "/ui")
    assert (len(starts(dealer, "bare")), len(starts(dealer, "wrapper"))) == (1, 0)
    assert "built without one" in dealer.log()

    dealer.reload({"models": models | {"full": install(dealer, FILES)}})
    assert dealer.get("/").data.decode() == FILES["/"]
