import torch

from support import small_model


def test_k_along_a_series_of_checkpoints_follows_the_size_of_their_gradients(cli, small, store, tmp_path):
    """A head that is 2^6 times smaller makes the gradients in the blocks as much smaller, so k must rise by 6."""
    for name, shrunk in (("a", 0), ("b", 0), ("c", 6)):
        model = small_model(tie_word_embeddings=False)
        with torch.no_grad():
            model.lm_head.weight *= (1.01 if name == "b" else 1) * 2.0**-shrunk
        model.save_pretrained(tmp_path / name)
    settings = [word for word in small if not word.startswith("model")]
    series = "model.path=" + ",".join(str(tmp_path / name) for name in "abc")
    command = ("select-k", "-m", *settings, "model=pretrained", series, "train.checkpoint_step=0", f"store={store}")
    a, b, c = cli(*command, "--format", "json").rows
    assert [row["model.path"][-1] for row in (a, b, c)] == ["a", "b", "c"]
    assert a["held_k"] == b["held_k"] == a["best_k"] and c["held_k"] == c["best_k"] == a["best_k"] + 6
    assert f"The longest stretch is k = {a['held_k']}, for 2 of these 3 checkpoints." in cli(*command).out


def test_k_along_one_training_run(cli, small, store):
    rows = cli("select-k", "-m", *small, "train.checkpoint_step=1,3", f"store={store}", "--format", "json").rows
    assert [row["train.checkpoint_step"] for row in rows] == [1, 3]
    assert all(str(row["held_k"]) in row["admissible"].split() for row in rows)


def test_scaling_works_on_packed_ranks_and_keeps_the_bits_of_clean_training(run):
    row = run("train.mode=packed", "protection=exponent_scaling", "fault=none").row
    assert (row["status"], row["weight_l2"]) == ("ok", 0)
