"""Turns one model's settings into its final commands, one for each group that it may run on."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from proxy.catalog.folders import FoundModel
from proxy.catalog.inventory import Inventory
from proxy.catalog.models import Deployment, Model, Prefill, backend_environment
from proxy.catalog.trials import Trial
from proxy.config.load import suggest
from proxy.config.schema import AUTO, Config, GroupChoice, ModelSettings
from proxy.config.secrets import Secrets
from proxy.config.shell import PID, PORT, split_command, take_assignments
from proxy.errors import SettingError
from proxy.llama import flags
from proxy.llama.claims import Claim, check_readable, claim_group, claim_pasted, forbid_silent_spill
from proxy.llama.devices import (
    HiddenCardError,
    Numbering,
    canonical,
    endpoint,
    family_and_number,
    is_cpu,
    is_rpc,
)
from proxy.llama.flags import CommandLine, Problem
from proxy.llama.help import Help

_OTHER_ENGINES = ("vllm", "sglang", "ollama", "koboldcpp", "whisper-server", "sd-server")


class ModelBuilder:
    """Builds one Model. Its methods raise SettingError, with the key that is at fault.

    Call `survey` on every model before `build` on any: what a mask means depends on all the cards
    there are.
    """

    def __init__(
        self,
        name: str,
        settings: ModelSettings,
        config: Config,
        inventory: Inventory,
        trial: Trial | None = None,
        found: FoundModel | None = None,
    ) -> None:
        """`found` is given for a model from a folder, whose settings are the folder's."""
        self._found = found
        self._name = name
        self._settings = settings
        self._config = config
        self._inventory = inventory
        self._trial = trial if settings.is_llama else None
        self._help: Help | None = None
        self._is_auto = bool(found) or (settings.asks_auto_groups and AUTO not in config.groups)
        with self._at("cmd"):
            assigned, self._words = take_assignments(self._split(settings.cmd))
            self._env = settings.env | assigned
            if not settings.is_remote:
                self._check_program()

    def survey(self) -> None:
        """Tell the inventory of the cards that this model's binary and command know. Blocks."""
        settings, inventory = self._settings, self._inventory
        if not settings.is_llama:
            if settings.vram:
                inventory.ask_default_binary()
            return
        line = self._line([])
        needs_sizes = self._is_auto or settings.vram is not None
        self._help = inventory.ask(line, even_a_wrapper=needs_sizes).help
        if settings.groups is None and line.has(flags.DEVICE):
            inventory.note(self._pasted([]).cards)

    def build(self, known_secrets: Iterable[str]) -> Model:
        settings = self._settings
        deployments, prefill = self._deployments(), self._prefill()
        with self._at("stop_cmd"):
            stop_argv = tuple(self._split(settings.stop_cmd))
        words = [*self._words, *stop_argv, settings.url or ""]
        for deployment in deployments + (prefill.deployments if prefill else ()):
            words += [*deployment.argv, *(f"{key}={value}" for key, value in deployment.ini)]
        words += self._trial.flags if self._trial else ()
        secrets = Secrets.find(words, self._env, [settings.api_key, *known_secrets])
        return Model(self._name, settings, deployments, stop_argv, secrets, prefill, self._trial)

    def _check_program(self) -> None:
        if not (self._words and self._words[0]):
            raise ValueError("it names no program to run")
        if self._words[0].startswith("-"):
            raise ValueError("put the program, llama-server, first")
        if any(PID in text for text in (*self._words, *self._env.values())):
            raise ValueError(f"{PID} is known only once the server runs; use it in stop_cmd")

    def _deployments(self) -> tuple[Deployment, ...]:
        settings = self._settings
        if settings.is_remote:
            return (Deployment("remote", (), (), {}, is_llama=False),)
        if self._is_auto:
            return (self._automatic(settings.groups[0].args if settings.groups else ""),)
        if settings.groups is None:
            seen = self._inventory.cards_seen_by(self._line([]))
            return (self._pasted(seen or self._inventory.local_cards()),)
        if not settings.groups:
            with self._at("groups"):
                return (self._on_cards("none", [], None, []),)
        return self._on_groups(self._groups_on_trial(settings.groups), [], "groups")

    def _automatic(self, args: str) -> Deployment:
        """Return the command without cards, and with all those that it may be given."""
        with self._at("groups"):
            if not self._settings.is_llama:
                raise ValueError(
                    "only a llama-server can be measured; name groups in place of auto"
                )
            placing = (flags.DEVICE, flags.TENSOR_SPLIT, flags.MAIN_GPU)
            for flag in filter(self._trial_line().is_written, placing):
                raise ValueError(f"with `groups: auto` the proxy sets {flag.spellings[0]} itself")
            line = self._line(self._split(args))
            # With a download, llama.cpp could write to the file that --model names.
            downloads = line.has(flags.HF_REPO, flags.MODEL_URL, flags.DOCKER_REPO)
            if self._found and (line.is_written(flags.MODEL) or downloads or line.model_preset):
                raise ValueError("the folder's files are the models; name no other in its command")
            names, warning = self._cards_to_choose_from(line)
            line.remove(*placing)
            try:  # on no card at all, any card that it names is outside its group
                copy = CommandLine(line.argv, line.env, line.ini)
                claim_group(copy, [], None, self._numbering(line), self._help)
            except ValueError as error:
                cause = str(error).partition(", ")[0]
                raise ValueError(
                    f"with `groups: auto` the command may name no card: {cause}"
                ) from None
        if self._found:
            self._found.add_files(line, self._help)
        deployment = self._llama(AUTO, line, Claim(tuple(names), warning=warning))
        return replace(deployment, auto_names=names)

    def _cards_to_choose_from(self, line: CommandLine) -> tuple[dict[str, str], Problem | None]:
        """Return the binary's cards and the RPC cards under `cards`; failing those, the CPU."""
        local, numbering = [], self._numbering(line)
        for card in self._inventory.cards_seen_by(line):
            with suppress(HiddenCardError):
                if not is_cpu(numbering.to_model(card)):
                    local.append(card)
        # A build with Vulkan beside ROCm or CUDA lists each card twice.
        local = [card for card in local if family_and_number(card)[0] != "Vulkan"] or local
        stated = list(map(canonical, self._config.cards))
        cards = [*local, *(card for card in stated if is_rpc(card) and card == endpoint(card))]
        warning = None
        if not (cards := cards or list(filter(is_cpu, stated))):
            cards = ["CPU0"]
            fix = "use a build for your cards, or name RPC cards or CPU0 under `cards`"
            warning = Problem(f"{line.program} lists no card, so it runs on the CPU", fix)
        return {self._inventory.main_name(card): card for card in cards}, warning

    def _prefill(self) -> Prefill | None:
        if (prefill := self._settings.prefill) is None:
            return None
        own = {choice.group for choice in self._settings.groups or ()}
        with self._at("prefill", "groups"):
            if both := own.intersection(choice.group for choice in prefill.groups):
                raise ValueError(f"{min(both)} is one of the model's own groups; name another")
        with self._at("prefill", "args"):
            args = self._split(prefill.args)
        deployments = self._on_groups(prefill.groups, args, "prefill", "groups")
        return Prefill(deployments, prefill.min_tokens)

    def _on_groups(
        self, choices: Sequence[GroupChoice], args: list[str], *key: str
    ) -> tuple[Deployment, ...]:
        groups = self._config.groups
        found: dict[str, Deployment] = {}
        for index, choice in enumerate(choices):
            with self._at(*key, index):
                name = choice.group
                if name in found:
                    raise ValueError(f"the group {name} is listed twice")
                if name not in groups:
                    raise ValueError(f"unknown group {name}; {suggest(name, groups)}")
                cards = list(map(canonical, groups[name].cards))
                words = [*args, *self._split(choice.args)]
                found[name] = self._on_cards(name, cards, groups[name].split, words)
        return tuple(found.values())

    def _on_cards(
        self, group: str, cards: list[str], split: str | None, args: list[str]
    ) -> Deployment:
        """Return the command on these cards. Raises ValueError if it reaches outside them."""
        if not self._settings.is_llama:
            return self._other_engine(group, cards, args)
        line = self._line(args)
        if sorted(tried := self._cards_on_trial()) == sorted(cards):
            cards = tried
        if self._trial_line().has(flags.SPLIT_MODE):
            split = None
        claim = claim_group(line, cards, split, self._numbering(line), self._help)
        forbid_silent_spill(line, self._help)
        return self._llama(group, line, claim)

    def _pasted(self, known_cards: Sequence[str]) -> Deployment:
        """Return the command on the cards that it names itself. `build.py` names its group."""
        line = self._line([])
        with self._at("cmd"):
            claim = claim_pasted(line, self._numbering(line), known_cards, self._help)
        forbid_silent_spill(line, self._help)
        return self._llama("", line, claim)

    def _other_engine(self, group: str, cards: list[str], args: list[str]) -> Deployment:
        argv, url = (*self._words, *args), self._settings.url
        is_told_port = any(PORT in text for text in (*argv, *self._env.values()))
        if not is_told_port and (url is None or PORT in url):
            raise SettingError(
                ("models", self._name, "cmd"),
                f"`engine: other` must listen on {PORT}; put that in its command, "
                "or give its fixed address as `url`",
            )
        claimed = tuple(dict.fromkeys(map(endpoint, cards)))
        return Deployment(group, claimed, argv, self._env, False, proxy_env=self._inventory.env)

    def _llama(self, group: str, line: CommandLine, claim: Claim) -> Deployment:
        line.remove(*flags.OWNED)
        for flag in filter(line.ini_values, flags.URL_CHANGING):
            line.set(flag, "")
        line.set(flags.ALIAS, self._name)
        return Deployment(
            group,
            claim.cards,
            line.argv,
            {name: value for name, value in self._env.items() if name in line.env} | claim.env,
            is_llama=True,
            warning=claim.warning,
            ini=line.ini,
            help=self._help,
            proxy_env=self._inventory.env,
            numbering=self._numbering(line),
        )

    def _line(self, args: list[str]) -> CommandLine:
        """Return the model's command with these arguments, and then a trial's, appended."""
        env = backend_environment(self._inventory.env, self._env, is_llama=True)
        line = CommandLine([*self._words, *args], env)
        line.ini = self._inventory.ini(line.env)
        if self._trial:
            _replace_options(line, self._trial.flags, self._help)
        with self._at("cmd"):
            if program := line.barrier or _other_engine_in(line):
                raise ValueError(
                    f"a `{program}` line needs `engine: other`, `groups`, and {PORT} as port"
                )
            check_readable(line)
        return line

    def _trial_line(self) -> CommandLine:
        return CommandLine(["llama-server", *(self._trial.flags if self._trial else ())], {})

    def _cards_on_trial(self) -> list[str]:
        return list(map(canonical, self._trial_line().items(flags.DEVICE)))

    def _groups_on_trial(self, choices: list[GroupChoice]) -> list[GroupChoice]:
        """Return the groups to use. A trial's --device picks among them, and orders the cards."""
        if not (tried := self._cards_on_trial()):
            return choices
        fitting = [
            choice
            for choice in choices
            if (group := self._config.groups.get(choice.group))
            and sorted(map(canonical, group.cards)) == sorted(tried)
        ]
        if not fitting:
            message = f"--device {','.join(tried)} must name just the cards of one of these groups"
            raise SettingError(("models", self._name, "groups"), message)
        return fitting

    def _numbering(self, line: CommandLine) -> Numbering:
        return Numbering(self._inventory.env, line.env, self._inventory.number_of_uuid)

    def _split(self, command: str | None) -> list[str]:
        return split_command(command or "", self._config.fragments, self._inventory.env)

    @contextmanager
    def _at(self, *key: str | int) -> Iterator[None]:
        """Report a ValueError as a mistake at this key of the model."""
        try:
            yield
        except ValueError as error:
            path = (
                ("folders", self._found.folder, "cmd")
                if self._found and not self._trial
                else ("models", self._name, *key)
            )
            raise SettingError(path, str(error)) from None


def _replace_options(line: CommandLine, words: Sequence[str], help: Help | None) -> None:
    """Append arguments, in place of any that the command has for the same flags."""
    replaced: set[str] = set()
    for option in flags.split_options(words):
        entry = help.entries.get(option.flag) if help else None
        replaced.update(entry.flag.spellings + entry.flag.negations if entry else [option.flag])
    kept, is_kept = [], True
    for word in line.args:
        if flags.is_flag(word):
            is_kept = flags.spelling(word) not in replaced
        if is_kept:
            kept.append(word)
    line.args = [*kept, *words]


def _other_engine_in(line: CommandLine) -> str | None:
    """Return the name of a server that is plainly not llama.cpp's.

    An unknown program is taken for a wrapper, and a load would wait in vain for its socket.
    """
    if line.names_llama_server:
        return None
    names = [Path(word).name for word in line.launcher]
    if any(PORT in word for word in line.launcher):  # a wrapper gets no port, only flags
        return names[0]
    return next((name for name in names if name.partition(".")[0] in _OTHER_ENGINES), None)
