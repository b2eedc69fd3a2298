from proxy.catalog.build import build_catalog
from proxy.catalog.listing import Listing
from proxy.catalog.load_reports import LoadReports
from proxy.config.schema import Config
from tests.support.gguf_files import write_gguf


def test_the_listing_follows_the_file_and_the_command(tmp_path):
    path, listing = tmp_path / "m.gguf", Listing(LoadReports(tmp_path))

    def catalog(flags):
        command = f"{tmp_path}/llama-server -m {path} --device none {flags}"
        return build_catalog(Config(models={"a": {"cmd": command}}))

    def context(catalog):
        return listing.metadata(catalog, ["a"])["a"].context

    first = catalog("")
    assert context(first) is None
    write_gguf(path, "llama", {"context_length": 8192, "block_count": 2})
    assert context(first) == 8192
    write_gguf(path, "llama", {"context_length": 4096, "block_count": 2}, {"weight": (64,)})
    assert context(first) == 4096
    assert context(catalog("-c 1024")) == 1024
