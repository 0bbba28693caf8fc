import huggingface_hub
import pytest

from trainsdc.config.compose import compose_sweep
from trainsdc.config.groups import options, register_options

register_options()
ONE_OF_EACH_GRID = ["fault.seed=0", "fault.module=v_proj", "fault.phase=forward"]
# Hydra composes each choice of groups anew, and the leaderboard has a hundred.
OWN = {"leaderboard": ["protection=zclip"], "vulnerability": ["model.path=mine", "data.path=notes.txt"]}
OWN |= {key: ["protection=sdcguard"] for key in ["leaderboard_operators", "leaderboard_wide"]}
OWN["map_pretrained"] = ["model.path=mine"]


@pytest.mark.parametrize("name", options("experiment"))
def test_every_experiment_composes(name):
    settings = [f"experiment={name}", *ONE_OF_EACH_GRID, "fault.elements=10", *OWN.get(name, [])]
    configs, _ = compose_sweep(settings, multirun=True, screening=name.startswith("map"))
    paper = name.startswith("paper_")
    large = paper or name.endswith("_wide")
    assert configs and all(config.model.name.startswith(("tiny_", "pretrained")) != large for config in configs)
    assert all(
        (config.train.tokens_per_step == 49_152 and len(config.data.parts()) == 6) == paper for config in configs
    )


def test_a_dry_run_at_the_papers_size_needs_no_hub_and_no_weights(cli, store, monkeypatch):
    def offline(*arguments, **settings):
        raise ConnectionError("offline")

    for function in ("dataset_info", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, function, offline)
    settings = [
        "experiment=paper_ablation",
        "fault.seed=0",
        "fault.elements=1e5",
        "protection=trainsdc",
        f"store={store}",
    ]
    outcome = cli("run", "-m", "--dry-run", "--format", "json", *settings)
    llama = outcome.rows[0]
    assert "out of reach" in outcome.err and llama["parameters"] == 1_235_814_400 and not store.exists()
    # The Q/K projections are 2.26% of this model's step: one pass over 16 layers of 2048 x 2560 weights.
    assert 2 * 16 * 2048 * 2560 * 49_152 * 814 / (llama["tflop"] * 1e12) == pytest.approx(0.0226, rel=0.07)
    assert 70 < llama["memory_gb"] < 100
    assert cli("run", "-m", *settings).code == 2
