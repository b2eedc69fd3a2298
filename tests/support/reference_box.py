"""The commands of the four-card server that the proxy is designed around, for tiny models."""

import re
import shlex

# As their owner keeps them. Note the fixed port, the order of the cards, and `1\` without a space.
DEEPSEEK = r"""llama-server --host 0.0.0.0 --port 8080 \
--model /models/DeepSeek-V4-Flash-IQ2XXS.gguf \
--model-draft /models/dspark-DeepSeek-V4-Flash-Q8_0.gguf \
--spec-type draft-dspark --spec-draft-n-max 3 --n-gpu-layers all --n-gpu-layers-draft all \
--parallel 1 --fit off --flash-attn on --ctx-size 524288 \
--device ROCm3,ROCm2,ROCm1,ROCm0 --tensor-split 11,12,12,8 --split-mode layer \
--spec-draft-device ROCm0 --spec-draft-backend-sampling \
--batch-size 4096 --ubatch-size 256 --poll 50"""
GEMMA = r"""llama-server --host 0.0.0.0 --port 8080 \
--model /models/gemma-4-31B-it-qat-Q4_0.gguf \
--spec-draft-model /models/mtp-gemma-4-31B-it-Q8_0.gguf \
--spec-draft-n-max 3 --spec-type draft-mtp \
--n-gpu-layers all --n-gpu-layers-draft all \
--device ROCm2,ROCm3 --ctx-size 98304 --split-mode tensor"""
QWEN = r"""llama-server --host 0.0.0.0 --port 8080 \
--model /models/Qwen3.8-27B-Q6_K.gguf \
--device ROCm2,ROCm3 --split-mode tensor \
--spec-type draft-mtp --spec-draft-n-max 4 \
-b 4096 -ub 256 --parallel 1\
--n-gpu-layers all --jinja \
--reasoning-effort medium"""
GEMMA_ON_ONE_CARD = GEMMA.replace("ROCm2,ROCm3", "ROCm0").replace("mode tensor", "mode none")

TINY_FILES = {
    "DeepSeek-V4-Flash-IQ2XXS.gguf": "tiny-long.gguf",
    "dspark-DeepSeek-V4-Flash-Q8_0.gguf": "tiny-long-dspark.gguf",
    "gemma-4-31B-it-qat-Q4_0.gguf": "tiny-gemma4.gguf",
    "mtp-gemma-4-31B-it-Q8_0.gguf": "tiny-gemma4-mtp.gguf",
    "Qwen3.8-27B-Q6_K.gguf": "tiny-qwen35-mtp.gguf",
}


def runnable(command, llama_server, models, rpc_cards):
    """Replace the command's files with tiny ones, and each ROCmN with the card rpc_cards[N].

    llama.cpp names RPC cards by their place in --rpc, so that flag is added.
    """
    used = sorted(set(re.findall(r"ROCm(\d)", command)))
    command = re.sub(r"ROCm(\d)", lambda card: f"RPC{used.index(card[1])}", command)
    command = re.sub(r"/models/(\S+)", lambda file: _quote(models / TINY_FILES[file[1]]), command)
    servers = ",".join(rpc_cards[int(number)] for number in used)
    return f"{_quote(llama_server)} --rpc {servers}" + command.removeprefix("llama-server")


def _quote(path):
    return shlex.quote(str(path))
