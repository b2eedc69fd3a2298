"""How a preset's keys become llama-server's flags."""

# A key is any spelling of an option without its dashes, or its variable. Listed are the options
# with several spellings or an irregular variable; the first spelling is the one written.
_WITH_VALUE = """
--threads -t; --threads-batch -tb; --cpu-mask -C; --cpu-range -Cr; --cpu-mask-batch -Cb;
--cpu-range-batch -Crb; --ctx-size -c; --n-predict --predict -n; --batch-size -b BATCH;
--ubatch-size -ub UBATCH; --flash-attn -fa; --rope-scaling ROPE_SCALING_TYPE; --cache-type-k -ctk;
--cache-type-v -ctv; --defrag-thold -dt; --device -dev; --override-tensor -ot; --n-cpu-moe -ncmoe;
--n-gpu-layers --gpu-layers -ngl; --split-mode -sm; --tensor-split -ts; --main-gpu -mg; --fit -fit;
--fit-target -fitt; --fit-ctx -fitc; --model -m; --model-url -mu; --docker-repo -dr;
--hf-repo -hf -hfr; --hf-file -hff; --hf-repo-v -hfv -hfrv; --hf-file-v -hffv; --hf-token -hft;
--log-colors; --verbosity --log-verbosity -lv; --seed -s; --temp --temperature; --logit-bias -l;
--json-schema -j; --json-schema-file -jf; --lookup-cache-static -lcs; --lookup-cache-dynamic -lcd;
--cache-type-k-draft --spec-draft-type-k -ctkd SPEC_DRAFT_CACHE_TYPE_K;
--cache-type-v-draft --spec-draft-type-v -ctvd SPEC_DRAFT_CACHE_TYPE_V;
--hf-repo-draft --spec-draft-hf -hfd -hfrd SPEC_DRAFT_HF_REPO; --threads-draft -td;
--threads-batch-draft -tbd; --cpu-mask-draft -Cd; --cpu-range-draft -Crd;
--cpu-mask-batch-draft -Cbd; --override-tensor-draft -otd; --n-cpu-moe-draft -ncmoed;
--device-draft --spec-draft-device -devd; --model-draft --spec-draft-model -md;
--n-gpu-layers-draft --gpu-layers-draft --spec-draft-ngl -ngld; --ctx-checkpoints -ctxcp;
--checkpoint-every-n-tokens -cpent CHECKPOINT_EVERY_NT; --cache-ram -cram; --reverse-prompt -r;
--parallel -np N_PARALLEL; --mmproj -mm; --mmproj-url -mmu; --mmproj-device -mmdev; --alias -a;
--path STATIC_PATH; --timeout -to; --reasoning -rea; --reasoning-format THINK;
--reasoning-budget THINK_BUDGET; --reasoning-budget-message THINK_BUDGET_MESSAGE;
--slot-prompt-similarity -sps; --model-vocoder -mv
"""
_SWITCHES = """
--swa-full; --no-host; --mlock; --cpu-moe -cmoe; --check-tensors; --log-disable; --offline;
--verbose --log-verbose -v; --ignore-eos; --backend-sampling -bs; --special -sp; --spm-infill;
--cpu-moe-draft --spec-draft-cpu-moe -cmoed; --reuse-port; --embeddings --embedding;
--reranking --rerank; --metrics ENDPOINT_METRICS; --props ENDPOINT_PROPS;
--load-on-startup; --lora-init-without-apply; --tts-use-guide-tokens; --spec-default
"""
# Each of these also has a form with no- before it.
_TWO_WAY_SWITCHES = """
--perf; --escape -e; --kv-offload -kvo; --repack; --mmap; --direct-io -dio; --op-offload;
--log-prefix; --log-timestamps; --kv-unified -kvu; --cache-idle-slots; --context-shift; --warmup;
--cont-batching -cb; --mmproj-auto; --mmproj-offload; --webui-mcp-proxy; --ui-mcp-proxy; --webui;
--ui; --cache-prompt; --slots ENDPOINT_SLOTS; --models-autoload; --jinja; --skip-chat-parsing;
--prefill-assistant; --spec-draft-backend-sampling
"""
_IRREGULAR_NEGATIONS = {
    "nkvo": "no-kv-offload",
    "nr": "no-repack",
    "ndio": "no-direct-io",
    "nocb": "no-cont-batching",
    "no-mmproj": "no-mmproj-auto",
}
_OFF = ("false", "off", "disabled", "0")


def _by_key(table: str) -> dict[str, str]:
    options = [option.split() for option in table.split(";")]
    return {
        _from_variable(word) if word[0] != "-" else word.lstrip("-"): spellings[0]
        for spellings in options
        for word in spellings
    }


def _from_variable(name: str) -> str:
    return name.removeprefix("LLAMA_ARG_").removeprefix("LLAMA_").lower().replace("_", "-")


_VALUED, _ONE_WAY, _TWO_WAY = map(_by_key, (_WITH_VALUE, _SWITCHES, _TWO_WAY_SWITCHES))


def option_words(key: str, value: str) -> tuple[str, list[str]]:
    """The option that a preset's line sets, and its words in a command."""
    key = _from_variable(key) if len(key) > 3 else key  # only short flags tell -c from -C
    key = _IRREGULAR_NEGATIONS.get(key, key)
    is_on = value.lower() not in _OFF
    if flag := _TWO_WAY.get(key.removeprefix("no-")):
        return flag, [flag if is_on != key.startswith("no-") else f"--no-{flag[2:]}"]
    if flag := _ONE_WAY.get(key):
        return flag, [flag] if is_on else []
    flag = _VALUED.get(key, f"--{key}")
    # Of a later build's option, only the value tells whether it is a switch.
    if key not in _VALUED and value.lower() in ("true", "false"):
        return flag, [flag] if is_on else []
    return flag, [flag, value]


def is_unknown_switch_off(key: str, value: str) -> bool:
    """Whether the line turns off something that may be on by default, by a flag unknown here."""
    flag, words = option_words(key, value)
    return not words and flag not in _ONE_WAY.values()
