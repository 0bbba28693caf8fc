"""The commands behind the shipped results, in parts that do not depend on one another."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHIPPED = ROOT / "docs/results"

SEEDS = range(1, 11)
# Each pretrained model's name in conf/, and the two layers that are struck.
MODELS = {"smollm2": "20,10", "pythia": "4,2"}

Commands = list[str]


def settings(model: str, seed: int) -> str:
    """Those that the runs of experiment=modules_MODEL start from."""
    return f"model=pretrained +size={model} train.seed={seed} fault.bit_pool=no_top_exponent"


def _modules(model: str, seed: int) -> Commands:
    alone = settings(model, seed)
    screen = f"screen -m {alone} screen.snapshots=1 fault.module=random fault.layer={MODELS[model]}"
    return [
        f"run -m experiment=modules_{model} train.seed={seed}",
        f"trace -m {alone} fault.module=q_proj,k_proj,v_proj,up_proj,down_proj fault.seed={seed}0,{seed}1",
        f"{screen} fault.phase=forward screen.faults=18",
        f"{screen} fault.phase=backward screen.faults=6",
    ]


def _protections(model: str, seed: int) -> Commands:
    own = f"-m experiment=protections_{model} train.seed={seed}"
    screen = f"screen {own} screen.snapshots=1 fault.phase=forward"
    return [
        f"run {own}",
        f"false-alarms {own} train.steps=60 protection=[residual_guard,exponent_scaling] "
        "protection.exponent_scaling.interval=5",
        f"{screen} protection=trainsdc screen.faults=14",
        f"{screen} protection=none fault.op=random fault.elements=3125 screen.faults=24",
    ]


# A part's name is the folder of its results, and then the name of its archive.
PARTS: dict[str, Commands] = {
    f"reproduction/{model}-{kind.__name__.lstrip('_')}-{seed:02}": kind(model, seed)
    for model in MODELS
    for kind in (_modules, _protections)
    for seed in SEEDS
}
PARTS |= {f"width/seed-{seed:02}": [f"run -m experiment=width train.seed={seed}"] for seed in SEEDS}
PARTS |= {f"{name}/all": [f"run -m experiment={name}"] for name in ("demo", "detection", "leaderboard_operators")}
