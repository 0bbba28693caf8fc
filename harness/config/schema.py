"""Every setting, with its default and its range. docs/reference/configuration.md describes them."""

from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal

from trainsdc.config.fields import Range, build, convert
from trainsdc.injectors.faults import Fault
from trainsdc.injectors.faults.drop import Drop
from trainsdc.injectors.faults.outages import Outage
from trainsdc.injectors.schedule import Placement
from trainsdc.protections import Protection

Count = Annotated[int, Range(at_least=1)]
Natural = Annotated[int, Range(at_least=0)]
Positive = Annotated[float, Range(above=0)]
Beta = Annotated[float, Range(at_least=0, below=1)]

MOST_SCREENED = 100_000


@dataclass(frozen=True)
class ModelConfig:
    name: str = "custom"
    family: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    path: str | None = None
    revision: str | None = None
    optimizer_state: str = "auto"
    attention: Literal["eager", "fused"] = "eager"


@dataclass(frozen=True)
class MixPart:
    path: str = ""
    subset: str | None = None
    split: str = "train"
    revision: str | None = None
    column: str = "text"
    weight: Positive = 1.0


@dataclass(frozen=True)
class DataConfig:
    source: Literal["sotu", "files", "hub"] = "sotu"
    path: str | None = None
    subset: str | None = None
    split: str = "train"
    revision: str | None = None
    column: str = "text"
    encoding: str = "utf-8"
    document: Literal["auto", "file", "paragraph", "line"] = "auto"
    quoting: Literal["csv", "none"] | None = None
    chat_template: Literal["plain"] | None = None
    tokenizer: str = "auto"
    tokenizer_revision: str | None = None
    held_out: Annotated[float, Range(above=0, at_most=0.5)] = 0.05
    max_tokens: Count | None = None
    mix: dict[str, Any] | None = field(default=None, hash=False)
    eval_path: str | None = None

    @property
    def key(self) -> str:
        """The setting that `path` came from, for messages."""
        return "data.path"

    def for_evaluation(self) -> "EvalConfig":
        """The corpus at `eval_path`, which is read and tokenized with the same settings."""
        shared = ("column", "encoding", "document", "quoting", "chat_template", "tokenizer", "tokenizer_revision")
        return EvalConfig("files", self.eval_path, **{key: getattr(self, key) for key in shared})

    def parts(self) -> dict[str, tuple["DataConfig", float]]:
        """Each corpus of the mix as a config of its own, with its weight."""
        found = {}
        for name, settings in (self.mix or {}).items():
            part = asdict(build(MixPart, convert(settings, dict, f"data.mix.{name}"), f"data.mix.{name}."))
            weight = part.pop("weight")
            found[name] = replace(self, mix=None, **part), weight
        return found


class EvalConfig(DataConfig):
    @property
    def key(self) -> str:
        return "data.eval_path"


@dataclass(frozen=True)
class TrainConfig:
    checkpoint_step: Natural = 300
    steps: Annotated[int, Range(at_least=2)] = 100
    lead_in: Natural | None = None
    clean_runs: Annotated[int, Range(at_least=2)] = 5
    ranks: Count = 4
    devices: Count | None = None
    microbatches: Count = 1
    batch_size: Count = 3
    seq_len: Count = 64
    eval_sequences: Count = 96
    seed: Natural = 0
    precision: Literal["fp32", "bf16", "bf16_emulated", "fp16", "fp8"] = "bf16_emulated"
    device: Literal["cpu", "cuda"] = "cpu"
    threads: Count = 1
    mode: Literal["tuned", "packed"] | None = None
    eager_layers: tuple[Natural, ...] | Literal["all"] | None = None
    activation_checkpointing: bool = False
    on_nonfinite: Literal["skip", "propagate"] = "skip"
    keep_weights: bool = False
    optimizer: Literal["adamw", "muon", "sgd"] | None = None
    lr: Positive = 3e-3
    warmup_steps: Natural = 30
    total_steps: Count | None = None
    final_lr_ratio: Annotated[float, Range(at_least=0, at_most=1)] = 0.1
    beta1: Beta = 0.9
    beta2: Beta = 0.95
    eps: Positive = 1e-8
    weight_decay: Annotated[float, Range(at_least=0)] = 0.1
    clip: Positive | None = 1.0

    @property
    def device_count(self) -> int:
        return self.devices or self.ranks

    @property
    def merges_microbatches(self) -> bool:
        """Whether a rank's microbatches are the rows of one pass."""
        return self.packs_ranks or (self.mode == "tuned" and self.microbatches > 1)

    @property
    def packs_ranks(self) -> bool:
        """Whether a whole step is one pass."""
        return self.mode == "packed"

    @property
    def microbatches_per_pass(self) -> int:
        return (self.ranks if self.packs_ranks else 1) * (self.microbatches if self.merges_microbatches else 1)

    def compiled_layers(self, layers: int) -> list[int]:
        if self.mode != "tuned" or self.eager_layers == "all":
            return []
        return [layer for layer in range(layers) if layer not in (self.eager_layers or ())]

    @property
    def last_step(self) -> int:
        return self.checkpoint_step + self.steps

    @property
    def schedule_steps(self) -> int:
        return self.total_steps or self.last_step

    @property
    def sequences_per_step(self) -> int:
        return self.ranks * self.microbatches * self.batch_size

    @property
    def tokens_per_step(self) -> int:
        return self.sequences_per_step * self.seq_len


@dataclass(frozen=True)
class FaultConfig:
    kind: Fault
    placement: Placement

    @property
    def is_outage(self) -> bool:
        return isinstance(self.kind, Outage)

    @property
    def drops_updates(self) -> bool:
        return isinstance(self.kind, Drop)

    def as_dict(self) -> dict[str, Any]:
        rate = None if self.placement.steps or self.placement.lasting else self.placement.rate
        return {"name": self.kind.name, **asdict(self.placement), **asdict(self.kind), "rate": rate}


@dataclass(frozen=True)
class RecoveryConfig:
    name: Literal["none", "rollback", "evict"] = "none"
    cross_check: Annotated[float, Range(at_least=0, at_most=1)] = 0.05
    spike_sigmas: Positive = 6.0
    spares: Natural = 0
    ram_every: Count = 10
    ram_keep: Natural = 3
    disk_every: Count = 50
    disk_keep: Count = 3
    max_rollbacks: Natural = 8

    @property
    def evict(self) -> bool:
        return self.name == "evict"


@dataclass(frozen=True)
class LoggerConfig:
    name: Literal["none", "wandb"] = "none"
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    mode: Literal["online", "offline"] | None = None


@dataclass(frozen=True)
class ScreenConfig:
    faults: Annotated[int, Range(at_least=1, at_most=MOST_SCREENED)] | None = None
    margin: Annotated[float, Range(above=0, below=0.5)] | None = None
    confirm: Natural | None = None
    snapshots: Count | None = None
    limit: Annotated[float, Range(at_least=0)] | None = None


@dataclass(frozen=True)
class RunConfig:
    model: ModelConfig
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    fault: FaultConfig | None = None
    protection: tuple[Protection, ...] = ()
    recovery: RecoveryConfig | None = None
    logger: LoggerConfig = LoggerConfig()
    store: str = "results"
    workers: Count | None = None
    check_memory: bool = True
    compile: bool = True
    shortcuts: bool = True
    save_every: Annotated[float, Range(at_least=0)] = 600.0
    timeout: Positive = 600.0
    screen: ScreenConfig | None = None

    def as_dict(self) -> dict[str, Any]:
        """What is stored with a run: all but where and how it was launched."""
        return {
            "model": asdict(self.model),
            "data": asdict(self.data),
            "train": asdict(self.train),
            "fault": self.fault.as_dict() if self.fault else {"name": "none"},
            "protection": {part.name: asdict(part) for part in self.protection},
            "recovery": asdict(self.recovery) if self.recovery else {"name": "none"},
        }
